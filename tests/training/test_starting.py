import numpy as np
import pytest
import torch
from helpers import fit, same_weights
from sklearn.decomposition import PCA

from pyro_vae import VAE, datasets

DIGITS = datasets.mnist()[0].x[:1500]


def new():
    torch.manual_seed(0)
    return VAE(net=("resmlp", {"width": 64}), latent=8)


def test_a_new_encoder_starts_at_the_principal_components():
    z = new().initialize(DIGITS).embed(DIGITS).numpy()
    components = PCA(8, svd_solver="full").fit_transform(DIGITS.flatten(1).numpy())
    assert (abs(np.corrcoef(z.T, components.T)[:8, 8:].diagonal()) > 0.9).all()


def test_a_new_decoder_starts_closer_than_the_mean_image():
    found = new().initialize(DIGITS).reconstruct(DIGITS)
    assert (found - DIGITS).square().mean() < 0.85 * DIGITS.var(0).mean()


@pytest.mark.parametrize("change", ["set", "frozen", "trained", "loaded"])
def test_weights_that_are_no_longer_the_first_are_kept(change):
    vae = new()
    if change == "set":
        torch.nn.init.xavier_normal_(vae.decoder.net.layers[0].weight)
    elif change == "frozen":
        vae.encoder.requires_grad_(False)
    elif change == "trained":
        fit(vae, DIGITS[:8])
    else:
        vae.load_state_dict(dict(VAE(net=("resmlp", {"width": 64}), latent=8).state_dict()))
    before = [weight.clone() for weight in vae.parameters()]
    assert all(map(torch.equal, before, vae.initialize(DIGITS).parameters(), strict=True))


def test_a_model_that_was_saved_untrained_starts_as_it_would_have(tmp_path):
    loaded = VAE.load(new().save(tmp_path / "new.safetensors"))
    assert same_weights(loaded.initialize(DIGITS), new().initialize(DIGITS))


def test_rows_in_which_few_cells_vary_keep_the_random_weights():
    x = DIGITS.clone()
    x[:, :, 1:] = 0
    assert all(map(torch.equal, new().parameters(), new().initialize(x).parameters(), strict=True))


def test_only_a_brief_run_on_many_rows_gets_smaller_batches():
    x = torch.rand(10_000, 6).round()
    plans = [VAE(shape=6).trainer(x, epochs=epochs).plan for epochs in (2, 30, None)]
    assert [plan.batch_size for plan in plans] == [128, 256, 256]
