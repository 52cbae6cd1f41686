"""Time series: how people hold them, the parts `series` and `recurrent`, and how gaps are filled."""

from .decoder import Series
from .domain import SeriesDomain
from .recurrent import Recurrent

__all__ = ["Recurrent", "Series", "SeriesDomain"]
