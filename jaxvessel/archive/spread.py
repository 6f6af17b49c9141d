"""Spreads the pieces of one large input over threads or a Ray cluster."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from jaxvessel.archive.placement import Slot, free_slots, live_nodes
from jaxvessel.archive.ray_session import ray_session
from jaxvessel.archive.worker import prepare_worker
from jaxvessel.cores import usable_cores
from jaxvessel.errors import UsageError

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
_RETRIES = 3


@contextmanager
def worker_map(
    ray: str | None = None, workers: int | None = None, accelerator: bool = True
) -> Iterator[Map]:
    """Yield a lazy `map(function, items)` that keeps order and holds few results at once.

    `ray` and `workers` are those of `run_archive`. On Ray the function is sent once and unpickled
    once in each worker, and an item whose worker dies is tried again up to three times.
    """
    if ray is None:
        count = workers or usable_cores()
        threads = ThreadPoolExecutor(count)
        try:
            yield lambda function, items: _in_order(
                (threads.submit(function, item).result for item in items), count + 1
            )
        finally:
            threads.shutdown(cancel_futures=True)
    else:
        with ray_session(ray):
            yield lambda function, items: _on_ray(function, items, workers, accelerator)


def _in_order(promises: Iterator[Callable[[], Any]], at_once: int) -> Iterator[Any]:
    waiting: deque[Callable[[], Any]] = deque()
    for promise in promises:
        waiting.append(promise)
        if len(waiting) >= at_once:
            yield waiting.popleft()()
    while waiting:
        yield waiting.popleft()()


def _on_ray(
    function: Callable[[Any], Any], items: Iterable[Any], workers: int | None, accelerator: bool
) -> Iterator[Any]:
    import ray

    slots = free_slots(live_nodes(), [], workers, accelerator)
    if not slots:
        raise UsageError("the Ray cluster has no node with cores")
    # Ray places the calls itself, so all ask for the same: the smallest share of the best kind.
    slots = [slot for slot in slots if slot.accelerator == slots[0].accelerator]
    slot = min(slots, key=lambda slot: slot.cores)
    call = ray.remote(max_calls=0, max_retries=_RETRIES, **slot.resources())(_call)
    pickled = ray.put(ray.cloudpickle.dumps(function))

    def promise(item: Any) -> Callable[[], Any]:
        reference = call.remote(pickled, slot, item)

        def result() -> Any:
            try:
                return ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise RuntimeError(f"its workers kept dying: {error}") from error

        return result

    return _in_order(map(promise, items), 2 * len(slots))


def _call(pickled: bytes, slot: Slot, item: Any) -> Any:
    return _load(pickled, slot)(item)


@lru_cache(maxsize=1)
def _load(pickled: bytes, slot: Slot) -> Callable[[Any], Any]:
    prepare_worker(slot)
    return pickle.loads(pickled)
