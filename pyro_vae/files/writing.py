"""Writes that leave a file whole or as it was."""

import os
import uuid
from pathlib import Path

type PathLike = str | os.PathLike[str]


def write(path: PathLike, content: bytes) -> Path:
    """Write under a temporary name and then rename, so that a failure leaves the old file as it was."""
    path = Path(path).expanduser()
    target = path.resolve()  # through a symbolic link, not over it
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    return path


def sweep(folder: Path) -> None:
    """Remove the temporary files of writes that were killed."""
    for leftover in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        leftover.unlink()
