"""`audit` passes a good model, and catches one that copies and one with independent columns."""

import numpy as np
import pytest
import torch
from helpers import fit, repeatably, tiny
from sample_data import people
from sklearn.metrics import roc_auc_score

from pyro_vae import VAE, audit
from pyro_vae.domains.tables import auditing, measures

TRAIN, TEST = people(800), people(800, seed=1)


@pytest.fixture(scope="module")
def trained():
    vae = repeatably(VAE.from_data, TRAIN)
    repeatably(vae.fit, TRAIN, progress=False)
    return vae


def drawing(monkeypatch, rows):
    monkeypatch.setattr(auditing.verbs, "decode", lambda *_, **__: rows)


def test_a_good_model(trained):
    found = audit(trained, TRAIN, TEST)
    assert found.detection > 0.8 and found.copies[0] < 0.01 and found.closer < 0.6 and found.membership["samples"] < 0.6
    assert found.rules["state follows from zip"][0] < 0.01 and found.rules["total follows from wage, bonus"][0] < 0.01
    assert "no guarantee" in repr(found) and found.plot().encode().startswith(b"\x89PNG")
    assert found == audit(trained, TRAIN, TEST[TEST.columns[::-1]])


def test_a_model_that_copies(trained, monkeypatch):
    drawing(monkeypatch, trained.schema.to_tensor(TRAIN))
    found = audit(trained, TRAIN, TEST)
    assert (
        found.copies[0] == 1 and found.copies[1] < 0.01 and found.closer > 0.99 and found.membership["samples"] > 0.99
    )
    assert found.detection > 0.85 and not any(share for share, _ in found.rules.values())


def test_a_model_with_independent_columns(trained, monkeypatch):
    x = trained.schema.to_tensor(TRAIN)
    drawing(monkeypatch, x.gather(0, torch.rand(x.shape).argsort(0)))
    found = audit(trained, TRAIN, TEST)
    assert found.detection < 0.1 and all(ours == real for ours, real in found.columns.values())
    assert {("state", "zip"), ("total", "wage"), ("job", "wage")} <= set(list(found.pairs)[:4])
    assert found.rules["state follows from zip"] == pytest.approx((0.75, 0), abs=0.05)


def test_labels_one_column_and_mistakes(trained):
    data = TRAIN[["wage"]], (TRAIN.job == "cook").to_numpy() * 1
    vae = VAE.from_data(data[0], classes=2)
    fit(vae, data)
    assert not audit(vae, (data[0][:400], data[1][:400]), (data[0][400:], data[1][400:])).pairs
    for arguments, cause in [
        ((trained, TRAIN, TRAIN), "also a training row"),
        ((trained, TRAIN, TEST[:5]), "20 rows"),
        ((tiny(), TRAIN, TEST), "a table"),
    ]:
        with pytest.raises(ValueError, match=cause):
            audit(*arguments)


def test_auc():
    scores = np.random.default_rng(0).integers(9, size=100) + np.repeat([2, 0], [40, 60])
    assert measures.auc(scores[:40], scores[40:]) == pytest.approx(roc_auc_score(np.arange(100) < 40, scores))
