"""None"""

import sys

import onnx
import onnxruntime
import pytest
import torch
from helpers import DECODERS, ENCODERS, NETS, OwnDecoder, OwnEncoder, rows, shake, tiny
from torch.testing import assert_close

from pyro_vae import export

SHAPE = (2, 9, 5)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(["output"], {name: value.numpy() for name, value in inputs.items()})[0])


@pytest.mark.parametrize(
    ("part", "parts"),
    [(part, {"net": net}) for net in NETS for part in ("decoder", "encoder")]
    + [("decoder", {"decoder": name, "classes": 3}) for name in DECODERS if name != "table"]
    + [("encoder", {"encoder": name, "missing": True, "shape": (6,), "classes": 3}) for name in ENCODERS]
    + [("generator", {"prior": name}) for name in ("normal", "maf", "nsf", "flow_matching")],
    ids=str,
)
@torch.no_grad()
def test_onnx_runtime_agrees(part, parts, tmp_path):
    vae = shake(tiny(**{"shape": SHAPE, **parts}), 0.03)
    path = export.onnx(vae, tmp_path / "model.onnx", part)
    assert list(tmp_path.iterdir()) == [path] and onnx.load(path).opset_import[0].version == 13
    for count in (1, 17):
        labels = torch.arange(count) % 3
        y = {"y": torch.eye(3)[labels]} if vae.classes else {}
        if part == "encoder":
            value = rows(count, vae.shape)
            value[0, 0] = torch.nan if vae.missing else 0
            expected = vae.embed((value, labels))
        else:
            z = value = torch.randn(count, 2)
            if parts.get("prior") in ("maf", "nsf", "flow_matching"):
                z = vae.prior().transform.inv(value)
            expected = getattr(vae.decoder(z, *y.values()), "mode" if parts.get("decoder") == "categorical" else "mean")
        assert_close(run(path, input=value, **y), expected, atol=1e-4, rtol=1e-5)


def test_a_users_parts_and_timestamps(tmp_path):
    vae = tiny(encoder=OwnEncoder, decoder=OwnDecoder)
    z = run(export.onnx(vae, tmp_path / "encoder", "encoder"), input=rows())
    assert_close(run(export.onnx(vae, tmp_path / "decoder"), input=z), vae.reconstruct(rows()))
    x = 1.7e9 + rows(decoder="gaussian").double()
    vae = tiny(decoder="gaussian").initialize(x)
    z = run(export.onnx(vae, tmp_path / "encoder", "encoder"), input=x)
    assert_close(run(export.onnx(vae, tmp_path / "decoder"), input=z), vae.reconstruct(x), atol=1e-4, rtol=0)


class Steered(OwnDecoder):
    def forward(self, z):
        return super().forward(z if z.shape[0] == 3 else -z)


class Special(OwnDecoder):
    def forward(self, z):
        return super().forward(torch.special.bessel_j0(z))


@pytest.mark.parametrize(
    ("parts", "part", "message"),
    [
        ({"prior": "mixture"}, "generator", "Mixture"),
        ({"decoder": Steered}, "decoder", "Steered.*disagrees"),
        ({"decoder": Special}, "decoder", "Special.*bessel"),
        ({}, "prior", "part must be"),
    ],
)
def test_what_cannot_be_exported_is_named(parts, part, message, tmp_path, capfd):
    with pytest.raises(ValueError, match=message):
        export.onnx(tiny(**parts), tmp_path / "model.onnx", part)
    assert not list(tmp_path.iterdir()) and not capfd.readouterr().out


def test_a_model_too_large_for_one_file_is_refused_at_once(tmp_path):
    vae = tiny()
    vae.decoder.register_buffer("huge", torch.zeros(1).expand(2**29))
    with pytest.raises(ValueError, match=r"2\.00 GiB"):
        export.onnx(vae, tmp_path / "model.onnx")


def test_absent_packages_get_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"^[^\n]*pip install onnx onnxruntime$"):
        export.onnx(tiny(), tmp_path / "model.onnx")
