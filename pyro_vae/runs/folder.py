"""A run's folder: finding one that is free or can be resumed, and keeping other processes out of it."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..files import storage
from ..files.storage import PathLike

CONFIG, CHECKPOINT, MODEL = "config.json", "resume.safetensors", "model.safetensors"
SHEETS = ("reconstructions", "references", "samples", "manifold")
FILES = (CONFIG, CHECKPOINT, MODEL, "metrics.csv", "loss.png", "data.png", "marginals.png", *SHEETS)


def _numbered(first: Path) -> Iterator[Path]:
    yield first
    named = first if first.name not in ("", "..") else first.resolve()
    yield from (named.with_name(f"{named.name}-{number}") for number in itertools.count(2))


def _occupied(folder: Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def _config(folder: Path) -> dict[str, Any]:
    """The folder's configuration, or nothing if `fit` did not write it."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return config if isinstance(config, dict) and "pyro_vae" in config else {}


def _newest(first: Path) -> Path | None:
    """The last run that was started with this `run_dir`. A user's own `seed-2` is no sequel to `seed`."""
    taken = itertools.takewhile(_occupied, _numbered(first))
    name = first.resolve().name
    runs = [
        folder
        for folder in taken
        if _config(folder).get("series") == name
        or (folder == first and (_config(folder) or (folder / CHECKPOINT).exists()))
    ]
    return runs[-1] if runs else None


@contextmanager
def claim(run_dir: PathLike, resume: bool) -> Iterator[Path]:
    """Lock the folder to train into. The system frees the lock when the process ends, however it ends."""
    first = Path(run_dir).expanduser()
    resumed = _newest(first) if resume else None
    for folder in [resumed] if resumed else _numbered(first):
        if not resumed and _occupied(folder):
            continue
        lock = FileLock(folder / ".lock", timeout=0)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            if resume:
                raise RuntimeError(f"another process is training into run_dir {folder}") from None
            continue
        except OSError as error:
            raise OSError(error.errno, f"cannot write to run_dir {folder}: {error.strerror}") from error
        try:
            if resumed or not _occupied(folder):  # another process may have run here meanwhile
                for name in (".", *SHEETS) if resumed else ():
                    storage.sweep(folder / name)
                yield folder
                return
        finally:
            lock.release()


def write_config(folder: Path, run_dir: PathLike, config: dict[str, Any]) -> None:
    series = _config(folder).get("series", Path(run_dir).expanduser().resolve().name)
    text = json.dumps({"pyro_vae": storage.FORMAT, "series": series, **config}, indent=2)
    storage.write(folder / CONFIG, f"{text}\n".encode())
