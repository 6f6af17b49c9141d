"""Spreads the pieces of one large input over threads or a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

from jaxvessel.archive.execute.backends import Backend
from jaxvessel.archive.execute.driver import Driver
from jaxvessel.archive.execute.ray_session import ray_session
from jaxvessel.archive.execute.schedule import Finished, Schedule
from jaxvessel.archive.execute.worker import Handler, OnFreeCore
from jaxvessel.cores import usable_cores
from jaxvessel.errors import UsageError
from jaxvessel.parallel import in_order, ordered_map

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@contextmanager
def worker_map(
    ray: str | None = None, workers: int | None = None, accelerator: bool = True
) -> Iterator[Map]:
    """Yield a lazy `map(function, items)` that keeps order and holds few results at once.

    `ray` and `workers` are those of `run_archive`. On Ray the function is unpickled once in each
    worker, and an item whose worker dies is tried again, as an input of an archive is.

    >>> with worker_map(workers=2) as map_:
    ...     list(map_(abs, [-1, 2]))
    [1, 2]
    """
    if ray is None:
        threads = workers or usable_cores()
        yield partial(ordered_map, threads=threads, ahead=threads)
        return
    with ray_session(ray):
        from jaxvessel.archive.execute.ray_backend import RayBackend

        yield partial(_map_on, RayBackend(ray, workers, None, accelerator))


class _Piece(NamedTuple):
    name: int
    item: Any


@dataclass
class _Applier(Handler):
    function: Callable[[Any], Any]

    def run(self, job: Any, on_free_core: OnFreeCore, trial: bool) -> tuple[Any, Exception | None]:
        try:
            return self.function(job), None
        except Exception as error:  # for the caller to raise, as the built-in map would
            return None, error


def _map_on(
    backend: Backend, function: Callable[[Any], Any], items: Iterable[Any]
) -> Iterator[Any]:
    schedule, finished = Schedule(), dict[int, Finished]()

    def submit(number: int, item: Any) -> Callable[[], Any]:
        schedule.add(_Piece(number, item))
        return partial(result, number)

    def result(number: int) -> Any:
        while number not in finished:
            finished.update((piece.job.name, piece) for piece in driver.step())
        if (piece := finished.pop(number)).reason:
            raise UsageError(f"piece {number} of the input {piece.reason}")
        if error := piece.value[1]:
            raise error
        return piece.value[0]

    with closing(Driver(backend, _Applier(function), schedule, lambda job, _: job.item)) as driver:
        ahead = 2 * max(1, len(backend.free_slots([], ())))
        yield from in_order(starmap(submit, enumerate(items)), ahead)
