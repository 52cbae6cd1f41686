"""A model for other runtimes: an ONNX file, or a web page that runs the decoder. Needs the `onnx` extra."""

from .graphs import onnx
from .page import explorer

__all__ = ["explorer", "onnx"]
