"""Writes a run's files while the next epoch trains."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from .. import files
from ..runtime import warn

Contents = dict[str, bytes]  #: by file name


class Writer(ThreadPoolExecutor):
    """Writes one set of files at a time, in their order, so that at most one waits in memory.

    Its thread only waits for the disk. It imports and locks nothing, so a loader may fork its workers meanwhile.
    """

    def __init__(self, folder: Path):
        super().__init__(1)
        self.folder = folder
        self.pending: tuple[int, Future[list[str]]] | None = None

    def write(self, contents: Contents, epoch: int) -> None:
        self.wait()
        self.pending = epoch, self.submit(self._write, contents)

    def wait(self) -> bool:
        """Whether the latest set was wholly written. It warns if not."""
        if self.pending is None:
            return True
        (epoch, job), self.pending = self.pending, None
        if errors := job.result():
            warn(
                f"epoch {epoch} was not wholly recorded ({'; '.join(errors)}). The model in memory is whole, and "
                "vae.save can write it elsewhere"
            )
        return not errors

    def _write(self, contents: Contents) -> list[str]:
        """A full disk, or a file that is open elsewhere, is no reason to lose the other files."""
        errors = []
        for name, content in contents.items():
            try:
                files.write(self.folder / name, content)
            except OSError as error:
                errors.append(str(error))
        return errors
