"""Gathers windows from any number of threads into fixed-shape batches for one jit(vmap)."""

import itertools
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxvessel.cores import usable_cores
from jaxvessel.engine import runtime
from jaxvessel.engine.grid import Patch, cut, lay_grid
from jaxvessel.errors import UsageError
from jaxvessel.models import Backend, Model
from jaxvessel.models.networks import load_network

# Not float16: activations of the larger U-Nets overflow it.
PRECISIONS = ("float32", "bfloat16")
_ACCELERATOR_LANES = 2  # batches in flight per device, so that copies overlap with arithmetic

Signature = tuple[tuple[int, ...], int, np.dtype]  # a window's sides, channels and dtype
Window = tuple[np.ndarray, np.ndarray]  # pixels, and which of them are inside


@dataclass
class _Job:
    image: np.ndarray
    inside: np.ndarray
    patch: Patch
    deliver: Callable[[Patch, np.ndarray], None]
    done: Future[None] = field(default_factory=Future)


class Engine:
    """A model, loaded onto every local device. `predict` may be called from many threads.

    Args:
        model: The model to run.
        precision: One of `PRECISIONS`. By default float32 on a CPU, and bfloat16 elsewhere.
        batch_size: Windows per call. By default one on a CPU, where a window per core is
            fastest, and as many as the network asks for on an accelerator.
        devices: By default all local ones.
    """

    def __init__(
        self,
        model: Model,
        *,
        precision: str | None = None,
        batch_size: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise UsageError(f"precision must be one of {PRECISIONS}, not {precision!r}")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"the batch size must be at least 1, not {batch_size}")
        runtime.prepare()
        self.devices = list(devices or jax.local_devices())
        platform = self.devices[0].platform
        dtype = precision or ("float32" if platform == "cpu" else "bfloat16")
        hopper = all(getattr(d, "compute_capability", None) == "9.0" for d in self.devices)
        self.backend = Backend(platform, dtype, hopper)
        network = load_network(model)
        self.tiling = network.tiling
        self._batch_size = batch_size
        self._graph, state = nnx.split(network)
        self.weights, self._tree = jax.tree.flatten(state)

        placed = [(device, jax.device_put(self.weights, device)) for device in self.devices]
        self._turns = itertools.cycle(placed)
        cpu_lanes = max(usable_cores(), len(placed))
        self._lanes = ThreadPoolExecutor(
            cpu_lanes if platform == "cpu" else _ACCELERATOR_LANES * len(placed), "engine"
        )
        self._lock = threading.Lock()
        self._waiting: dict[Signature, deque[_Job]] = defaultdict(deque)
        self._compiling = threading.Lock()
        self._compiled: dict[tuple[Signature, Any], Callable[[list[Window]], Any]] = {}

    @property
    def compilations(self) -> int:
        """How many programs have been compiled, or read from the cache, so far."""
        return len(self._compiled)

    def function(self, backend: Backend) -> Any:
        """The jitted `(weights, windows, inside) -> probabilities`, with a leading batch axis."""
        graph, tree = self._graph, self._tree

        def predict(weights: list[jax.Array], window: jax.Array, inside: jax.Array) -> jax.Array:
            network = nnx.merge(graph, jax.tree.unflatten(tree, weights))
            # Accelerators would otherwise round float32 products to fewer bits.
            exact = backend.dtype == "float32" and backend.platform != "cpu"
            with jax.default_matmul_precision("highest" if exact else "default"):
                return network.predict(window, inside, backend)

        return jax.jit(jax.vmap(predict, in_axes=(None, 0, 0)))

    def batch_size(self, window: tuple[int, ...]) -> int:
        if self._batch_size or self.backend.platform == "cpu":
            return self._batch_size or 1
        return max(1, self.tiling.batch_px // math.prod(window))

    def predict(self, image: np.ndarray, inside: np.ndarray | None = None) -> np.ndarray:
        """Probabilities for every pixel.

        Args:
            image: `(*sides, channels)`, as the network expects it.
            inside: bool `(*sides,)`. Windows with nothing inside are not computed, and read 0.

        Returns:
            float32 `(*sides, classes)`.
        """
        shape = image.shape[:-1]
        inside = np.broadcast_to(True, shape) if inside is None else inside
        if inside.shape != shape or not image.size:
            raise ValueError(f"cannot predict on an image {image.shape} with a mask {inside.shape}")
        window, patches = lay_grid(shape, self.tiling)
        # One window always runs, because only an output says how many classes there are.
        if len(patches) > 1:
            patches = [patch for patch in patches if inside[patch.target].any()] or patches[:1]
        stitched: list[np.ndarray] = []

        def deliver(patch: Patch, output: np.ndarray) -> None:
            with self._lock:
                if not stitched:
                    stitched.append(np.zeros((*shape, output.shape[-1]), np.float32))
            stitched[0][patch.target] = output[patch.kept]

        jobs = [_Job(image, inside, patch, deliver) for patch in patches]
        signature = (window, image.shape[-1], image.dtype)
        with self._lock:
            self._waiting[signature].extend(jobs)
        for _ in range(math.ceil(len(jobs) / self.batch_size(window))):
            self._lanes.submit(self._serve, signature)
        try:
            for job in jobs:
                job.done.result()
        finally:
            for job in jobs:
                job.done.cancel()  # after an error or Ctrl-C, drop what has not started
        return stitched[0]

    def _serve(self, signature: Signature) -> None:
        """Run one batch of whatever is waiting. Batches fill by themselves when devices lag."""
        window = signature[0]
        size = self.batch_size(window)
        with self._lock:
            waiting = self._waiting[signature]
            jobs = [waiting.popleft() for _ in range(min(size, len(waiting)))]
            jobs = [job for job in jobs if job.done.set_running_or_notify_cancel()]
            if not jobs:
                return
            device, weights = next(self._turns)
        try:
            program = self._program(signature, device, weights)
            windows = [
                (cut(j.image, j.patch, window), cut(j.inside, j.patch, window)) for j in jobs
            ]
            for job, output in zip(jobs, program(windows), strict=True):
                job.deliver(job.patch, output)
        except BaseException as error:
            for job in jobs:
                job.done.set_exception(error)
        else:
            for job in jobs:
                job.done.set_result(None)

    def _program(
        self, signature: Signature, device: Any, weights: Any
    ) -> Callable[[list[Window]], Any]:
        key = signature, device
        if key not in self._compiled:
            with self._compiling:  # or every lane would compile the same program
                if key not in self._compiled:
                    self._compiled[key] = self._compile(signature, device, weights)
        return self._compiled[key]

    def _compile(
        self, signature: Signature, device: Any, weights: Any
    ) -> Callable[[list[Window]], Any]:
        """A function from up to a batch of windows to their outputs on the host.

        Windows travel one by one, and the blanks that fill a batch stay on the device. When the
        host is the slow part, most batches are nearly empty, and copying costs more than computing.
        """
        window, channels, dtype = signature
        size, function = self.batch_size(window), self.function(self.backend)
        empty = np.zeros((*window, channels), dtype), np.zeros(window, bool)
        blanks = size * [jax.device_put(empty, device)]

        def predict(weights: Any, windows: list[Window]) -> list[jax.Array]:
            return list(function(weights, *map(jnp.stack, zip(*windows, strict=True))))

        compiled = jax.jit(predict).lower(weights, blanks).compile()

        def program(windows: list[Window]) -> Any:
            outputs = compiled(weights, windows + blanks[len(windows) :])
            return jax.device_get(outputs[: len(windows)])

        return program
