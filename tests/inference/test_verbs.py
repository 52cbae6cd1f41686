"""What the verbs give."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import zuko
from helpers import DECODERS, ENCODERS, NETS, PRIORS, Student, exact_kl, fit, rows, shake, suits, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close


def test_kl_by_latent():
    vae, x = shake(tiny(latent=3), 0.2), rows()
    report = vae.evaluate(x, 3000)
    assert report.kl_by_latent == pytest.approx(exact_kl(vae, x).tolist(), abs=0.02)
    assert sum(report.kl_by_latent) == pytest.approx(report.kl) == report.kl_by_site["z"]
    assert len(tiny(Student).evaluate(x).kl_by_latent) == 2
    assert [tiny(**parts).evaluate(x).kl_by_latent for parts in ({"prior": "maf"}, {"encoder": "full"})] == [None] * 2


def test_decode():
    vae, z = tiny("maf", classes=["a", "b"]), torch.randn(5, 2)
    expected = vae.decoder(z, torch.eye(2)[1]).mean.detach()
    for latents in (z, z.double().numpy(), z.tolist(), pd.DataFrame(z.numpy())):
        assert_close(vae.decode(latents, "b"), expected)
    assert_close(vae.decode(z[0], y=["b"]), expected[:1])
    assert vae.decode(z[:0], "a").shape == (0, 6)
    for bad, message in [(z.T, "2 columns"), (z / 0, "infinity")]:
        with pytest.raises(ValueError, match=message):
            vae.decode(bad, "a")


def test_clusters_are_the_components_posterior():
    vae, x = shake(tiny("mixture"), 0.3), rows()
    z, components = vae.embed(x).numpy(), vae.prior().components
    root = components.scale[..., None] * components.factor.inverse()
    parameters = zip(vae.prior.logits.softmax(0), components.loc, root.mT @ root, strict=True)
    joint = np.stack([w.item() * stats.multivariate_normal(m.detach(), v.detach()).pdf(z) for w, m, v in parameters], 1)
    assert_close(vae.clusters(x), torch.tensor(joint / joint.sum(1, keepdims=True)).float())
    for prior, count in (("vamp", 5), (zuko.mixtures.GMM, 2)):
        assert_close(tiny(prior).clusters(x) @ torch.ones(count), torch.ones(40))
    with pytest.raises(ValueError, match="prior='mixture'"):
        tiny("maf").clusters(x)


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


def test_temperature_narrows_the_noise_of_the_prior():
    def latents(vae, temperature):
        seen = []
        with vae.decoder.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            vae.generate(4000, temperature=temperature)
        return seen[-1]

    flow = shake(tiny("maf"), 0.3)
    assert flow.prior().transform(latents(flow, 0.5)).std().item() == pytest.approx(0.5, abs=0.02)
    mixture = tiny(("mixture", {"components": 2}))
    mixture.prior.loc.data = torch.tensor([[-9.0, -9], [9, 9]])
    z = latents(mixture, 0.5)
    assert (z.abs() - 9).std().item() == pytest.approx(0.5, abs=0.02) and z.mean().abs() < 0.5
    assert len(flow.generate(5, temperature=0).unique(dim=0)) == 1 and len(flow.sample(3, temperature=0.5)) == 3
    with pytest.raises(ValueError, match="not a StudentT"):
        tiny(Student).generate(1, temperature=0.5)
