"""Records outcomes as they come in, counts them and shows how far the run is."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from jaxvessel.archive.journal import Outcome, Writer

log = logging.getLogger(__name__)

_FAILURES_SHOWN = 10
_LOG_EVERY_S = 30


class Progress:
    """Any thread may call `record`. The main one calls `tick` a few times a second."""

    def __init__(
        self, writer: Writer, total: int, show: bool, after_upload: Callable[[], None]
    ) -> None:
        self.writer = writer
        self.done = self.failed = 0
        self.first_failures: list[tuple[str, str]] = []
        self._total, self._show, self._after_upload = total, show, after_upload
        self._began = self._logged = time.monotonic()
        self._counting = threading.Lock()
        self._bar: Any = None

    def record(self, outcomes: Sequence[Outcome]) -> None:
        self.writer.append(b"".join([outcome.line for outcome in outcomes]))
        failures = [(name, reason) for name, reason, _ in outcomes if reason]
        with self._counting:
            self.done += len(outcomes) - len(failures)
            self.failed += len(failures)
            self.first_failures += failures[: _FAILURES_SHOWN - len(self.first_failures)]

    def tick(self) -> None:
        if self.writer.flush():
            self._after_upload()
        count, now = self.done + self.failed, time.monotonic()
        if not self._show or not count:
            return
        if sys.stderr.isatty():
            if self._bar is None:
                from tqdm import tqdm

                self._bar = tqdm(total=self._total, initial=count, unit=" inputs", smoothing=0.05)
            self._bar.set_postfix_str(f"{self.failed} failed" if self.failed else "", refresh=False)
            self._bar.update(count - self._bar.n)
        elif now > self._logged + _LOG_EVERY_S:  # a batch job's log wants lines, not a bar
            self._logged, rate = now, count / (now - self._began)
            left = timedelta(seconds=round((self._total - count) / rate))
            log.info(
                "%d of %d, %d failed, %.1f a second, %s to go",
                *(count, self._total, self.failed, rate, left),
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.update(self.done + self.failed - self._bar.n)
            self._bar.close()
        self.writer.close()
