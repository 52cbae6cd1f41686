"""What every plot returns."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from .. import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image


class Picture:
    """A sheet of pixels in `image`, or a chart in `figure`, which you may go on to edit with matplotlib."""

    def __init__(self, image: Image | None = None, figure: Figure | None = None):
        self.image, self.figure = image, figure

    def save(self, path: files.PathLike) -> Path:
        """Write the picture in the format of the path's suffix, such as `.png` or `.pdf`."""
        return files.write(path, self.encode(Path(path).suffix.lower() or ".png"))

    def encode(self, suffix: str = ".png") -> bytes:
        """The content of a file with this suffix."""
        from PIL.Image import registered_extensions

        buffer = io.BytesIO()
        if self.figure is not None:
            self.figure.savefig(buffer, format=suffix[1:])
        elif self.image is not None and suffix == ".png":
            self.image.save(buffer, "PNG", compress_level=1)
        elif self.image is not None and suffix in registered_extensions():
            self.image.save(buffer, registered_extensions()[suffix])
        else:
            raise ValueError(f"a sheet of pixels cannot be saved as {suffix}: use .png")
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encode()

    def __repr__(self) -> str:
        return "<Picture: a notebook shows it, and .save(path) writes it>"
