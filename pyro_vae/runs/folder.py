"""A run's folder: finding one that is free or can be resumed, and keeping other processes out of it."""

import itertools
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from .. import files
from ..files import PathLike

CONFIG, CHECKPOINT, MODEL, METRICS = "config.json", "resume.safetensors", "model.safetensors", "metrics.csv"
SHEETS = ("reconstructions", "references", "samples", "manifold")
FILES = (CONFIG, CHECKPOINT, MODEL, METRICS, "loss.png", "data.png", "marginals.png", *SHEETS)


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
    except FileNotFoundError, ValueError:
        return {}
    return config if isinstance(config, dict) and "pyro_vae" in config else {}


def _newest(first: Path) -> Path | None:
    """The last run that was started with this `run_dir`: `name-2` counts only if `fit` created it from `name`."""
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
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # Not by `tempfile`: where an ACL denies the folder, Windows has that try name after name.
            trial = folder / f".{uuid.uuid4().hex}.partial"
            trial.touch(exist_ok=False)
            trial.unlink(missing_ok=True)
        except OSError as error:
            raise OSError(error.errno, f"cannot write to run_dir {folder}: {error.strerror}") from error
        lock = _acquire(folder / ".lock")
        if lock is None and _has_locks(folder):
            if resume:
                raise RuntimeError(f"another process is training into run_dir {folder}")
            continue
        try:
            if resumed and (folder / MODEL).exists() and not (folder / CHECKPOINT).exists():
                raise FileExistsError(
                    f"cannot resume {folder}, which has no {CHECKPOINT}, and starting again there would replace its "
                    f"{MODEL}: open that with VAE.load, or leave out resume to start a new run beside it"
                )
            if resumed or not _occupied(folder):  # another process may have run here meanwhile
                for name in (".", *SHEETS) if resumed else ():
                    files.sweep(folder / name)
                yield folder
                return
        finally:
            if lock is not None:
                lock.release()


def _acquire(path: Path) -> BaseFileLock | None:
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except OSError, NotImplementedError:
        return None
    return lock


def _has_locks(folder: Path) -> bool:
    """Some network file systems have none. filelock may report that as a held lock, so try one that nobody holds."""
    path = folder / f".{uuid.uuid4().hex}.partial"
    lock = _acquire(path)
    if lock is not None:
        lock.release()
    path.unlink(missing_ok=True)
    return lock is not None


def encode_config(run_dir: PathLike, config: dict[str, Any], folder: Path) -> bytes:
    series = _config(folder).get("series", Path(run_dir).expanduser().resolve().name)
    return (json.dumps({"pyro_vae": files.FORMAT, "series": series, **config}, indent=2) + "\n").encode()
