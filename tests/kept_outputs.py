"""What the models under `saved/` must give for good."""

import torch
from sample_data import LABELLED, every_kind, people

from pyro_vae.data import Batch


def outputs(vae, x, y, z):
    """What a model must give for good. None of it needs a random draw."""
    vector = None if y is None else torch.eye(vae.classes)[y] if vae.classes else y
    context = {kind: [vector] * (y is not None and kind in vae.config.conditioned) for kind in vae.parts}
    with torch.no_grad():
        return {
            "prior": vae.prior(*context["prior"]).log_prob(z),
            "encoder": vae.encoder(x, *context["encoder"]).log_prob(z),
            "decoder": vae.decoder(z, *context["decoder"]).log_prob(x.nan_to_num()),
            "embed": vae.embed((x, y)),
            "reconstruct": vae.reconstruct((x, y)),
        }


def kept_frame():
    return (
        people(200)[["total", "state", "zip", "wage", "bonus", "height"]]
        .reset_index(drop=True)
        .join(every_kind(200)[["grade", "day", "iso", "maybe"]])
        .astype({"day": "datetime64[us, Europe/Paris]"})  # pandas 2 would choose nanoseconds
    )


def layout_outputs(vae, data):
    rows, z = data[:4], torch.linspace(-1, 1, vae.latent)
    with torch.no_grad():
        found = {"decoder": vae.eval().decoder(z).log_prob(vae.schema.to_tensor(rows)), "embed": vae.embed(rows)[:, :8]}
        if vae.missing:
            return found | {"impute": vae.schema.to_tensor(vae.impute(rows))}
        if vae.columns:
            return found | {"reconstruct": vae.reconstruct(rows[:, ::-1])}
        return found | {"draw": vae.prior().transform.inv(z), "reconstruct": vae.reconstruct(rows)[:, 0, 0]}


def run_outputs(vae, data):
    """What the model in a kept run's folder must give for good, on that run's data."""
    x, y = data if isinstance(data, tuple) else (data, None)
    rows = x[:3] if y is None else (x[:3], y[:3])
    z, cells = vae.embed(rows), vae.schema.to_tensor(x[:3])
    with torch.no_grad():
        log_prob = vae.eval().run_decoder(z, vae.prepare(cells, y if y is None else y[:3])[1]).log_prob(cells)
    return {
        "embed": z,
        "decoder": log_prob,
        "reconstruct": vae.schema.to_tensor(vae.reconstruct(rows)).flatten(1)[:, :20],
    }


def subclass_outputs(vae):
    z = vae.embed((LABELLED[0][:3], LABELLED[1][:3]))
    return torch.cat([z, vae.decode(z, 1), vae.run_prior(torch.eye(3)).log_prob(z[:, 2:]).detach()[:, None]], 1)


def steps_outputs(vae, data):
    rows = data[:3]
    x, z = vae.schema.to_tensor(rows), vae.embed(rows)
    with torch.no_grad():
        posterior = vae.eval().run_encoder(vae.schema.usual(Batch(x)).x)
        prior = vae.run_prior().log_prob(posterior.mean)
    decoded = vae.schema.to_tensor(vae.decode(z)).nan_to_num(-1)
    return torch.cat(
        [
            z.flatten(),
            prior,
            decoded.flatten() / 1000,
            vae.schema.to_tensor(vae.reconstruct(rows))[:, 0].flatten() / 1000,
        ]
    )
