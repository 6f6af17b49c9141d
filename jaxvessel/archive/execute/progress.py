"""Counts finished inputs, and shows how far the run is."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

log = logging.getLogger(__name__)

_FAILURES_SHOWN = 10
_LOG_EVERY_S = 30


class Progress:
    """A bar on a terminal, and a line in the log now and then elsewhere."""

    def __init__(self, total: int, show: bool) -> None:
        self.done = self.failed = 0
        self.first_failures: list[tuple[str, str]] = []
        self._total, self._show = total, show
        self._first: tuple[int, float] | None = None  # the first count above 0, and its time
        self._logged = time.monotonic()
        self._bar: Any = None

    def add_failure(self, name: str, reason: str) -> None:
        """Count a failed input, and keep the first few with their reasons."""
        self.failed += 1
        self.first_failures += [(name, reason)][: _FAILURES_SHOWN - len(self.first_failures)]

    def tick(self) -> None:
        """Update the bar, or log a line if one is due."""
        count, now = self.done + self.failed, time.monotonic()
        if not self._show or not count:
            return
        if self._first is None:  # loading and compiling say nothing of the rate
            self._first, self._logged = (count, now), now
        if sys.stderr.isatty():
            if self._bar is None:
                from tqdm import tqdm

                self._bar = tqdm(total=self._total, initial=count, unit=" inputs", smoothing=0.05)
            self._bar.set_postfix_str(f"{self.failed} failed" if self.failed else "", refresh=False)
            self._bar.update(count - self._bar.n)
        elif now > self._logged + _LOG_EVERY_S and self._first[0] < count < self._total:
            self._logged, rate = now, (count - self._first[0]) / (now - self._first[1])
            left = timedelta(seconds=round((self._total - count) / rate))
            log.info(
                "%d of %d, %d failed, %.2f a second, %s to go",
                *(count, self._total, self.failed, rate, left),
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.update(self.done + self.failed - self._bar.n)
            self._bar.close()
