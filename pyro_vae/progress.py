"""A progress bar for terminals, notebooks and log files."""

import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm


class Bar(tqdm):
    """Redraws itself where someone watches, and writes a plain line every ten seconds to a log.

    `status` is called only when the bar is drawn, so it may read from the device.
    """

    leave: bool
    monitor_interval = 0  # no background thread

    def __init__(self, total: int | None, status: Callable[[], str] = str, **options: Any):
        self.live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.status = status
        super().__init__(total=total, mininterval=0.3 if self.live else 10, miniters=1, **options)

    @property
    def format_dict(self) -> Any:
        return {**super().format_dict, "postfix": self.status()}

    def announce(self, text: str) -> None:
        """Say at once why the bar will stand still, until its description is next set."""
        if self.live:
            self.set_description(text)
        elif not self.disable:
            print(text, file=sys.stderr, flush=True)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self.live:
            return super().display(msg, pos)
        if msg is None and self.n > self.initial:
            print(self.format_meter(**{**self.format_dict, "ncols": 0}), file=sys.stderr, flush=True)
        return False

    def close(self) -> None:
        if not self.live and not self.disable:
            if self.leave:
                self.display()
            self.leave = False  # tqdm would add an empty line
        super().close()
