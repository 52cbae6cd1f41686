import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import fit, shake
from sample_data import STEPS, spellings
from torch.testing import assert_close

from pyro_vae import VAE, export

WORDS, SMALL = STEPS["tokens"]


def test_the_likelihood_sums_to_one_and_is_that_of_the_draws():
    vae = shake(VAE.from_data(["a", "ab", "", "b", ""], **SMALL), 0.2).double().eval()
    strings = ["".join(letters) for size in range(13) for letters in itertools.product("ab", repeat=size)]
    likelihood = vae.decoder(torch.ones(2).double())
    with torch.no_grad():
        probabilities = likelihood.log_prob(vae.schema.to_tensor(strings)).exp()
    drawn = vae.schema.restore(likelihood.sample([20_000]))
    assert probabilities.sum() + np.mean([len(row) > 12 for row in drawn]) == pytest.approx(1, abs=2e-3)
    assert 0.99 < probabilities.sum() <= 1
    assert_close(
        torch.tensor([drawn.count(row) / 20_000 for row in strings[:7]]).double(), probabilities[:7], atol=0.012, rtol=0
    )


def test_by_default_z_tells_the_row():
    words = spellings(400)
    vae = VAE.from_data(words)
    fit(vae, words, epochs=25)
    held_out = spellings(100, seed=1)
    assert vae.evaluate(held_out, 4).kl > 2
    assert np.mean(np.array(vae.reconstruct(held_out)) == held_out) > 0.2  # the commonest row has 0.1
    first, *_, last = vae.interpolate("k", "bababa", 3)
    assert [first, last] == vae.reconstruct(["k", "bababa"]) and "k" in first and "baba" in last


def test_an_unseen_token_scores_very_low_and_is_pointed_at():
    vae = VAE.from_data(WORDS, **SMALL)
    fit(vae, WORDS)
    usual, odd = vae.log_prob(["bakba", "ba☃ba"], 10)
    assert -60 < odd < usual - 20
    scores = vae.anomaly(["ba☃ba", ""], cells=True)
    assert [len(row) for row in scores] == [5, 0] and scores[0].argmax() == 2
    assert set("".join(vae.sample(200))) <= set("".join(WORDS))


@pytest.mark.parametrize(
    "hold", [tuple, np.array, pd.Series, pl.Series, pa.array, lambda rows: pd.Series(rows, dtype="category")]
)
def test_any_column_of_strings_gives_the_same(hold):
    vae = VAE.from_data(hold(WORDS), **SMALL)
    assert vae.schema.layout == VAE.from_data(WORDS, **SMALL).schema.layout
    assert_close(vae.embed(hold(WORDS)), vae.embed(WORDS))


def test_a_column_comes_back_with_its_index():
    column = pd.Series(WORDS, np.arange(40)[::-1], name="word")
    vae = VAE.from_data(column, **SMALL)
    found = vae.reconstruct(column)
    assert found.index.equals(column.index) and found.name == "word" and found.tolist() == vae.reconstruct(WORDS)


@pytest.mark.parametrize("tokens", [("the", "cat", "sat"), (10**12, -4, 7), (("C", 4), 2.5, "rest")], ids=str)
def test_lists_of_any_tokens_survive_saving(tokens, tmp_path):
    rows = [list(tokens[: 1 + k % 3]) for k in range(12)]
    vae = VAE.from_data(rows, **SMALL, **({"domain": "tokens"} if 2.5 in tokens else {}))
    loaded = VAE.load(vae.save(tmp_path / "model"))
    assert loaded.schema.restore(loaded.schema.to_tensor(rows)) == rows
    assert {token for row in loaded.sample(30) for token in row} == set(tokens)


def test_errors_name_their_cause(tmp_path):
    vae = VAE.from_data(WORDS, **SMALL)
    for call, words in [
        (lambda: VAE.from_data(pd.Series(["a", None, "b"])), "row 1 is .*must be a string"),
        (lambda: vae.embed([["b", "a"]]), "row 0 .*must be a string"),
        (lambda: vae.embed(pd.DataFrame({"word": WORDS})), "the one column"),
        (lambda: vae.with_prior("recurrent"), "latent at each step"),
        (lambda: VAE.from_data(WORDS, domain="tokens", prior="recurrent"), "one z for each row"),
        (lambda: VAE.from_data(WORDS, decoder="gaussian"), "not for tokens"),
        (lambda: export.onnx(vae, tmp_path / "graph"), "cannot export the decoder of tokens"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            call()
