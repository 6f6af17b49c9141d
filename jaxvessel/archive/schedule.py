"""Decides which worker gets which input. It knows nothing of Ray, and is told the time."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxvessel.archive import journal
from jaxvessel.archive.entry import Entry
from jaxvessel.archive.journal import Outcome

_AHEAD_S = 0.5  # a worker holds this much work beyond what it is doing
_MAX_AHEAD = 1024
_LATE_AFTER_S = 5
_DEATHS_ALONE = 2  # the first may be chance, such as a node being taken away
_DEADLY = f"killed its worker {_DEATHS_ALONE} times when run alone (a crash, or out of memory)"


@dataclass(eq=False)
class Hand:
    """What one worker holds, each with the time it was given, and how fast it works."""

    turns: int
    heard: float
    held: dict[str, tuple[Entry, float]] = field(default_factory=dict)
    per_second: float = 0
    alone: bool = False

    @property
    def ahead(self) -> int:
        # Rounded up, so that reading overlaps with computing, unless an input takes over 5 s.
        return min(int(self.per_second * _AHEAD_S + 0.9), _MAX_AHEAD)

    @property
    def wanted(self) -> int:
        """After how many outcomes it should come back for more."""
        return max(1, min(self.ahead // 2, len(self.held)))


class Schedule:
    """Every input gets exactly one outcome, whichever workers join, lag or die."""

    def __init__(self, pending: Iterable[Entry], suspects: Iterable[Entry]) -> None:
        self._pending, self._suspects = deque(pending), deque(suspects)
        self.left = len(self._pending) + len(self._suspects)
        self._hands: list[Hand] = []
        self._deaths: Counter[str] = Counter()
        self._doubled: dict[str, bool] = {}  # given to two workers -> whether it is finished
        self._usual_s: float | None = None

    def join(self, turns: int, now: float) -> Hand:
        self._hands.append(Hand(turns, now))
        return self._hands[-1]

    def give(self, hand: Hand, now: float) -> list[Entry]:
        if not hand.held:
            hand.alone = bool(self._suspects)
        if hand.alone:
            entries = [] if hand.held else [self._suspects.popleft()]
        elif self._pending:
            room = min(hand.turns + hand.ahead - len(hand.held), len(self._pending))
            entries = [self._pending.popleft() for _ in range(room)]
        else:
            entries = [] if hand.held else self._late(hand.turns, now)
        hand.held.update((entry.name, (entry, now)) for entry in entries)
        return entries

    def take(self, hand: Hand, outcomes: list[Outcome], now: float) -> list[Outcome]:
        """The outcomes that are news."""
        elapsed, hand.heard = now - hand.heard, now
        weight = min(1, max(0.25, elapsed / _AHEAD_S))
        hand.per_second += weight * (len(outcomes) / max(elapsed, 1e-3) - hand.per_second)
        news = []
        for outcome in outcomes:
            _, given = hand.held.pop(outcome.name)
            if not outcome.reason:
                usual = now - given if self._usual_s is None else self._usual_s
                self._usual_s = 0.95 * usual + 0.05 * (now - given)
            if not self._doubled.get(outcome.name):
                news.append(outcome)
            if outcome.name in self._doubled:
                self._doubled[outcome.name] = True
        self.left -= len(news)
        return news

    def lose(self, hand: Hand) -> list[Outcome]:
        """What a dead worker held is tried again, each input alone. Returns those given up."""
        self._hands.remove(hand)
        given_up = []
        for name, (entry, _) in hand.held.items():
            if name in self._doubled and (
                self._doubled[name] or any(name in other.held for other in self._hands)
            ):
                continue
            self._deaths[name] += hand.alone
            if self._deaths[name] < _DEATHS_ALONE:
                self._suspects.append(entry)
            else:
                given_up.append(journal.outcome(entry, reason=_DEADLY, deadly=True))
        self.left -= len(given_up)
        return given_up

    def _late(self, count: int, now: float) -> list[Entry]:
        """At the end, idle workers repeat what a slow one holds. The first answer counts."""
        before = now - max(_LATE_AFTER_S, 3 * self._usual_s) if self._usual_s is not None else None
        late = [
            entry
            for hand in self._hands
            for entry, given in hand.held.values()
            if before is not None and given < before and entry.name not in self._doubled
        ][:count]
        self._doubled.update((entry.name, False) for entry in late)
        return late
