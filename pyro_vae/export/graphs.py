"""ONNX graphs of a model's decoder, encoder and generator."""

import copy
import io
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from .. import files
from ..data import Batch
from ..distributions import from_normal, point_estimate
from ..inference import verbs
from ..inference.latents import centre
from ..inference.tracer import Tracer
from ..limits import integer
from ..priors.outline import Outline
from ..runtime import cpu_by_default, first_tensor, isolated, running, seeded
from ..vae import VAE

PARTS = ("decoder", "encoder", "generator")
MAX_BYTES = 2**31 - 2**24  #: protobuf, the format of an ONNX file, holds at most 2 GiB. This leaves room for the graph


def sketched(vae: VAE, z: Tensor, y: Tensor | None) -> Tensor | int:
    """What the outlines of these latents add to their grids, under a prior that has a sketch for them."""
    prior: Any = vae.prior
    lacks_y = (
        "prior" in vae.config.conditioned and "decoder" not in vae.config.conditioned
    )  # a decoder's graph has none
    if lacks_y or not isinstance(getattr(prior, "outline", None), Outline):
        return 0
    anchor = first_tensor(prior)
    y = prior.scaled(y.to(anchor) if y is not None and "prior" in vae.config.conditioned else None)
    found = prior.outline.sketch(z[:, prior.outline.cells :].to(anchor), y).flatten(1).to(z)
    return torch.cat([found, torch.zeros_like(z[:, prior.outline.cells :])], 1)


class _Part(nn.Module):
    """One of `PARTS` as a function of tensors. If it `sketches`, it adds the outline's sketch to the grid."""

    def __init__(self, vae: VAE, part: str, sketches: bool):
        super().__init__()
        self.sketches = sketches
        self.vae, self.part = copy.deepcopy(vae).cpu().float(), part
        self.eval()
        if part != "encoder":
            Tracer(vae).require_own_training("a graph of the decoder's mean")
        self.latent = next(iter(Tracer(self.vae).structure.latents.values()))
        # Columns such as timestamps need float64, which the encoder then takes and the decoder gives.
        self.needs_float64 = any(getattr(module, "needs_float64", False) for module in vae.encoder.modules())
        if part == "generator" and from_normal(self.vae.run_prior(self.example(1).get("y"))) is None:
            raise ValueError(
                f"cannot export the generator: the prior {type(vae.prior).__name__} is neither normal nor a flow "
                "over a normal. Export the decoder, and feed it draws from vae.prior()"
            )

    def forward(self, value: Tensor, y: Tensor | None = None) -> Tensor:
        if self.part == "encoder":
            return centre(self.vae.run_encoder(value, y), self.latent).float()
        if self.part == "generator" and (push := from_normal(self.vae.run_prior(y))):
            value = push(value)
        value = value + sketched(self.vae, value, y) if self.sketches else value
        value = value.reshape(-1, self.vae.shape[0], self.vae.latent) if self.vae.config.stepwise else value
        return point_estimate(self.vae.run_decoder(value, y))

    def follows_the_model(self) -> bool:
        """Whether the parts alone give what a subclass's `model` and `guide` give."""
        tracer = Tracer(self.vae)
        if [latent.width for latent in tracer.structure.latents.values()] != [self.vae.latent]:
            return False
        inputs = self.example(5)
        value, y = inputs["input"], inputs.get("y")
        found = self(value, y)
        labels = self.vae.schema.typical_y(5) if y is None else y.argmax(1) if self.vae.classes else y
        with running(self.vae):
            if self.part == "generator":
                (site,) = tracer.prior_sites(5, labels).values()
                if (push := from_normal(site["fn"])) is None:
                    return False
                value = push(value)
            expected = tracer.embed(Batch(value, labels)) if self.part == "encoder" else tracer.decode(value, labels)
        return torch.allclose(found, expected.to(found), 1e-4, 1e-5)

    def example(self, rows: int) -> dict[str, Tensor]:
        vae = self.vae
        width = vae.schema.y_width
        z, y = torch.randn(rows, vae.latent * (vae.shape[0] if vae.config.stepwise else 1)), None
        if width:
            y = torch.eye(width)[torch.arange(rows) % width]
        if self.latent.geometry != "convex":
            z = verbs.prior_draws(vae, rows, y)[:, : vae.latent]
        value = z
        if self.part == "encoder":
            value = point_estimate(vae.run_decoder(z, y)).to(torch.float64 if self.needs_float64 else torch.float32)
        kinds = ("prior", "decoder") if self.part == "generator" else (self.part,)
        takes_y = any(kind in vae.config.conditioned for kind in kinds)
        return {"input": value, "y": y} if takes_y and y is not None else {"input": value}


@cpu_by_default
def onnx(vae: VAE, path: files.PathLike, part: str = "decoder", *, opset: int = 13) -> Path:
    """Write one ONNX file with the input `input` and the output `output`, for any batch size.

    A graph with a conditioned part has a second input `y`: the context, or the label as a one-hot vector. The graph is
    run against PyTorch before it is written.

    Args:
        vae: The model.
        path: The file to write.
        part: `"decoder"` maps latents to the decoder's mean, `"encoder"` rows to their embeddings, and
            `"generator"` standard normal noise through a normal or flow prior and the decoder.
        opset: The ONNX operator set.
    """
    return files.write(path, graph(vae, part, opset))


def graph(vae: VAE, part: str, opset: int = 13, *, sketches: bool = False) -> bytes:
    """The content of the file that `onnx` writes."""
    if part not in PARTS:
        raise ValueError(f"part must be one of {', '.join(PARTS)}, not {part!r}")
    integer("opset", opset, 13, 20)
    if vae.schema.ragged and not (part == "decoder" and getattr(vae.decoder, "decodes_steps", False)):
        raise ValueError(f"cannot export the {part} of {vae.schema.domain.name}: it works on rows of any length")
    used = [vae.encoder] if part == "encoder" else [vae.decoder, vae.prior] if part == "generator" else [vae.decoder]
    size = 4 * sum(tensor.numel() for module in used for tensor in module.state_dict().values())
    if size > MAX_BYTES:
        raise ValueError(f"cannot export the {part}: it takes {size / 2**30:.2f} GiB, and one ONNX file holds under 2")
    try:
        import onnx as _  # noqa: F401
        import onnxruntime
    except ImportError:
        raise ImportError("export needs two more packages: pip install onnx onnxruntime") from None

    # The exporter turns its log on whatever its `verbose`, and on any failure prints its whole graph from C++.
    silent = patch.object(torch._C, "_jit_set_onnx_log_enabled", lambda *_: None)
    with torch.no_grad(), isolated(), seeded(0), warnings.catch_warnings(), silent:
        # The tracer's warnings are about constants that it folds; the comparison below is the real check.
        warnings.simplefilter("ignore")
        module, buffer = _Part(vae, part, sketches), io.BytesIO()
        if vae.overrides_statement() and not module.follows_the_model():
            raise ValueError(
                f"cannot export the {part}: the model and guide of {type(vae).__name__} do more there than call "
                "that part, and a graph holds only the parts"
            )
        try:
            inputs = module.example(3)
            torch.onnx.export(
                module,
                tuple(inputs.values()),
                buffer,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=["output"],
                dynamic_axes={name: {0: "batch"} for name in (*inputs, "output")},
                opset_version=opset,
                dynamo=False,  # the newer exporter cannot go below opset 18, and does not say so
            )
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4
            session = onnxruntime.InferenceSession(buffer.getvalue(), options, ["CPUExecutionProvider"])
            for rows in (1, 17):
                _compare(module, session, module.example(rows))
        except Exception as error:  # the exporter and the runtime raise many kinds
            culprit = type(vae.encoder if part == "encoder" else vae.decoder).__name__
            culprit += f" behind the prior {type(vae.prior).__name__}" if part == "generator" else ""
            raise ValueError(f"cannot export the {part} ({culprit}): {str(error).splitlines()[0]}") from error
    return buffer.getvalue()


def _compare(module: _Part, session: Any, inputs: dict[str, Tensor]) -> None:
    expected = module(*inputs.values())
    (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    tolerance = 1e-3 * max(1, float(expected.nan_to_num(0).abs().max()))
    if found.shape != expected.shape or not torch.from_numpy(found).allclose(expected, 0, tolerance, equal_nan=True):
        raise ValueError("its graph disagrees with PyTorch, as when a mean needs random draws or the data steers an if")
