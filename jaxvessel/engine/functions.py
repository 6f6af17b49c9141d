"""Turns what users hand in, a Flax module or any JAX function, into a function of one window."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvessel.engine import runtime
from jaxvessel.engine.graph import Graph, trace
from jaxvessel.errors import UsageError

Function = Callable[[Array], Any]
Sides = int | Sequence[int]
_MOST_CHANNELS = 1024


def as_function(network: Any) -> Function:
    """Return a network as a function. A module is copied, and the copy is in evaluation mode."""
    from flax import nnx  # slow to import, and a model in int8 does without

    module, method = network, "__call__"
    if isinstance(getattr(network, "__self__", None), nnx.Module):
        module, method = network.__self__, network.__name__
    if isinstance(network, type) or not callable(network):
        raise UsageError(
            "the network must be a Flax module, a JAX function of one window or a model from "
            f"`load_model`, not {network!r:.80}"
        )
    if not isinstance(module, nnx.Module):
        return network
    structure, state = nnx.split(module)
    leaves, tree = jax.tree.flatten(state)

    def call(window: Array) -> Any:
        copy = nnx.merge(structure, jax.tree.unflatten(tree, leaves))
        copy.eval()
        return getattr(copy, method)(window)

    return call


def with_batch_axis(function: Function) -> Function:
    """Return a function of one window from a function of a batch of them."""

    def call(window: Array) -> Any:
        output = function(window[None])
        return lax.squeeze(output, [0]) if isinstance(output, Array) else output

    return call


def trace_window(
    function: Function, shape: tuple[int, ...], dtype: Any, batch_axis: bool | None
) -> tuple[Function, Graph]:
    """Trace a network, with a batch axis if it needs one. Return the function that worked too."""
    ways = [function, with_batch_axis(function)]
    errors = []
    for way in ways if batch_axis is None else [ways[batch_axis]]:
        try:
            return way, trace(way, shape, dtype)
        except MemoryError:
            raise
        except Exception as error:  # users' code can raise anything
            errors.append(error)
    causes = [
        f"{type(error).__name__}: {error}".splitlines()[0][:400].rstrip(".") for error in errors
    ]
    cause = causes[0]
    if "TraceContext" in cause:
        cause = "it changes its own state. Call .eval() on the modules in it first"
    elif len({re.sub(r"[\W\d]", "", cause) for cause in causes}) > 1:
        cause += f". With a batch axis: {causes[1]}"
    raise UsageError(
        f"the network fails on a {np.dtype(dtype)} window of shape {shape}, whose last axis is "
        f"channels: {cause}"
    ) from errors[0]


def over_patches(
    classifier: Function, patch_px: Sequence[int], stride_px: Sequence[int], counts: Sequence[int]
) -> tuple[Function, list[int]]:
    """Return a function that classifies a grid of patches, and the margins that its window has.

    Each answer fills the cell of `stride_px` in the middle of its patch.
    """
    leads = [(patch - stride + 1) // 2 for patch, stride in zip(patch_px, stride_px, strict=True)]
    margins = [max(lead, 0) for lead in leads]
    starts = [
        margin - lead + stride * np.arange(count)
        for margin, lead, stride, count in zip(margins, leads, stride_px, counts, strict=True)
    ]
    corners = np.array([(*corner, 0) for corner in itertools.product(*starts)], np.int32)

    def classify(window: Array) -> Array:
        def answer(corner: Any) -> Array:
            return classifier(lax.dynamic_slice(window, corner, (*patch_px, window.shape[-1])))

        answers = jax.vmap(answer)(corners).reshape(*counts, -1)
        for axis, stride in enumerate(stride_px):
            answers = jnp.repeat(answers, stride, axis)
        return answers

    return classify, margins


def fingerprint(network: Any, window_px: Sides) -> str:
    """Return a hash of all that a network computes: its operations, weights and constants.

    It is the same in every process, and whatever the names in the network's code. The network is
    traced on windows of the usual dtypes, with the fewest channels that it takes and with colour.

    >>> fingerprint(lambda x: 2 * x, 64) == fingerprint(lambda window: 2 * window, 64)
    True
    >>> fingerprint(lambda x: 2 * x, 64) == fingerprint(lambda x: 3 * x, 64)
    False
    """
    runtime.prepare()
    function, errors = as_function(network), []
    windows = [(window_px,) * 2, (window_px,) * 3] if np.ndim(window_px) == 0 else [window_px]

    def digests(channels: int, dtypes: Sequence[str]) -> Iterator[str]:
        for sides, dtype in itertools.product(windows, dtypes):
            try:
                yield trace_window(function, (*np.ravel(sides).tolist(), channels), dtype, None)[
                    1
                ].digest()
            except UsageError as error:
                errors.append(error)

    for fewest in range(1, _MOST_CHANNELS + 1):
        with suppress(StopIteration):
            next(digests(fewest, ["float32", "uint8", "uint16"] if fewest <= 4 else ["float32"]))
            found = [
                digest
                for channels in sorted({fewest, 3, 4})
                for digest in digests(channels, ["float32", "uint8", "uint16"])
            ]
            return hashlib.sha256("".join(found).encode()).hexdigest()
    raise UsageError(f"{errors[0]}. It fails with up to {_MOST_CHANNELS} channels too")
