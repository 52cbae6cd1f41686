"""What a reader copies, and what a user installs: pytest -m manual"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, python
from nbclient import NotebookClient
from PIL import Image
from sample_data import photos

pytestmark = pytest.mark.manual
SOURCES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("pyro_vae/**/*.py")]

# The code runs as written, on fewer digits and for at most two epochs.
SHORTEN = """
import pyro_vae
_mnist, _fit = pyro_vae.datasets.mnist, pyro_vae.VAE.fit
pyro_vae.datasets.mnist = lambda: tuple(type(part)(*part[:n]) for part, n in zip(_mnist(), (2560, 200)))
pyro_vae.VAE.fit = lambda *a, epochs=None, **k: _fit(*a, epochs=min(epochs or 2, 2), **k)
"""


def blocks(path, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in found]


@pytest.mark.parametrize("path", [path for path in SOURCES if blocks(path, "python")], ids=lambda path: path.name)
def test_python_blocks(path, tmp_path):
    code = "\n".join(blocks(path, "python")).replace("pretrained=True", "pretrained=False")  # no download
    done = python("-c", SHORTEN + code, cwd=tmp_path, check=False, gpu=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("block", [block for path in ROOT.glob("docs/*.md") for block in blocks(path, "bash")])
def test_shell_blocks(block, tmp_path):
    """The README's two install a virtual environment, so .ci/run runs those."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["bash", "-ec", block], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and done.stdout.count("log-likelihood") == 1, done.stderr


@pytest.mark.parametrize(
    ("command", "written"),
    [
        (["train_mnist.py", "--recipe=flow-prior", "--resume"], ["flow-prior/samples/0002.png"]),
        (["train_mnist.py", "--recipe=manifold", "--run-dir=runs"], ["explorer.html", "decoder.onnx", "manifold"]),
        (["train_mnist.py", "--prior=vamp", "--encoder=iaf", "--latent=3", "--epochs=1"], ["mnist/loss.png"]),
        (["hierarchy.py"], ["hierarchy/samples.png"]),
        (["domain.py"], ["domain/tags.png", "domain/reconstructions.png"]),
        (["sphere.py"], ["sphere/walk.png"]),
        (["custom_prior.py"], ["student/latent.png"]),
        (
            ["compare_priors.py", "--seeds=2", "--samples=2", "--module", ROOT / "examples/custom_prior.py"],
            ["priors.png"],
        ),
        (["tabular.py"], ["tabular/latent.png", "tabular/marginals.png"]),
    ],
)
def test_examples(command, written, tmp_path):
    # Windows encodes output that is redirected as cp1252.
    run = "import runpy, sys; sys.stdout.reconfigure(encoding='cp1252', errors='strict'); "
    run += "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    python("-c", SHORTEN + run, ROOT / "examples" / command[0], *command[1:], cwd=tmp_path, gpu=True)
    assert all((tmp_path / "runs" / name).exists() for name in written)


def test_the_notebook_shows_each_picture_once(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", 4)
    next(cell for cell in notebook.cells if cell.source.startswith("EPOCHS")).source = "EPOCHS = 1"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in notebook.cells:
        pictures = sum("image/png" in output.get("data", {}) for output in cell.get("outputs", ()))
        assert pictures == bool(re.search(r"plot[.(]", cell.source) and cell.cell_type == "code")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--outdir", folder, ROOT)
    return folder


@pytest.mark.parametrize("kind", ["*.whl", "*.tar.gz", "git"])
def test_an_installed_package_runs_the_quickstart_offline(kind, built, tmp_path):
    source = f"git+{ROOT.as_uri()}" if kind == "git" else next(built.glob(kind))
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    start = "import socket, sys; sys.path.insert(0, 'site'); socket.socket.connect = None"
    end = "pyro_vae.export.explorer(vae, 'page.html'); print(pyro_vae.__file__)"
    done = python("-c", "\n".join([start, SHORTEN, *blocks(ROOT / "README.md", "python"), end]), cwd=tmp_path)
    assert str(tmp_path) in done.stdout and (tmp_path / "site/pyro_vae/py.typed").exists()


def test_the_photos_example(tmp_path):
    (tmp_path / "album").mkdir()
    for k, image in enumerate([*photos(6, (40, 60)), *photos(4, (50, 30))]):
        Image.fromarray(image).convert("L" if k == 3 else "RGB").save(
            tmp_path / "album" / f"{k}.{['JPG', 'png'][k % 2]}"
        )
    (tmp_path / "album" / "notes.txt").write_text("not an image")
    script = f"{SHORTEN}\nimport runpy\nrunpy.run_path({str(ROOT / 'examples/photos.py')!r}, run_name='__main__')"
    assert "bits per dim" in python("-c", script, "album", "--size=16", cwd=tmp_path, gpu=True).stdout
    assert (tmp_path / "runs/photos/samples.png").exists()
