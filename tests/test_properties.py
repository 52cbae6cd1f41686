"""Any shape, parts, dtype and batch size."""

import math

import pytest
import torch
from helpers import fit, rows, suits, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_vae.registry import DECODERS, ENCODERS, NETS, PRIORS


@pytest.mark.filterwarnings("ignore:.*had no value in training")
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    parts=st.tuples(*(st.sampled_from(list(names)) for names in (PRIORS, ENCODERS, DECODERS, NETS))),
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=4).map(tuple).filter(lambda s: len(s) != 3 or s[0] < 8),
    latent=st.integers(1, 7),
    count=st.integers(1, 9),
    batch_size=st.integers(1, 12),
    dtypes=st.tuples(*[st.sampled_from([torch.float32, torch.float64])] * 2),
    missing=st.booleans(),
    classes=st.integers(0, 2),
    objective=st.sampled_from(["elbo", "iwae"]),
)
def test_rows_in_rows_out(parts, shape, latent, count, batch_size, dtypes, missing, classes, objective):
    torch.manual_seed(0)
    shape = shape if suits(parts[2], shape) else shape[:1]
    missing &= parts[2] != "counts"  # it needs each row's total
    net = parts[3] if len(shape) in (2, 3) else "mlp"
    vae = tiny(*parts[:3], net, shape=shape, latent=latent, missing=missing, classes=classes).to(dtypes[0])
    x, y = rows(count, shape, parts[2]).to(dtypes[1]), torch.zeros(count)
    if missing:
        x[0] = math.nan
    assert math.isfinite(fit(vae, (x, y), epochs=1, batch_size=batch_size, objective=objective).train_loss[0])
    assert vae.log_prob((x, y), 2).isfinite().tolist() == [True] * count
    assert vae.reconstruct((x, y)).shape == vae.sample(count, y if classes else None).shape == x.shape
    torch.testing.assert_close(vae.embed((x, y))[-1:], vae.embed((x[-1:], y[-1:])), atol=1e-4, rtol=1e-4)
    if missing:
        filled = vae.impute((x, y), 2)
        assert filled.isfinite().all() == (count > 1) and (filled[1:] == x[1:]).all()
