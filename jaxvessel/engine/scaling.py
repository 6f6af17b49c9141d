"""Compares a network's graphs for windows of two sizes, to learn how its arrays follow the size.

That gives the network's stride. It also says whether a small image can be run inside a larger
window, with every layer's input masked beyond the image, and come out as if it were run alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from jaxvessel.engine.graph import (
    ELEMENTWISE,
    POOLS,
    REDUCTIONS,
    Graph,
    Node,
    array_digest,
    gathered_dimension,
)

_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes")  # settings that follow the window
_ANY_LAYOUT = ELEMENTWISE | POOLS | {"broadcast_in_dim", "transpose", "squeeze", "iota", "pad"}


@dataclass(frozen=True)
class Scaling:
    """How each of a graph's `steps` changes as the window grows along one axis.

    Attributes:
        rates: For each step, the elements that a dimension gains for each pixel, by dimension.
        counts: The steps that are literals in proportion to the side, as the divisor of a mean is.
        uses_size: Whether any constant changes its value with the side.
        maskable: Whether masking can stand in for a shorter side.
    """

    rates: list[dict[int, Fraction]]
    counts: frozenset[int]
    uses_size: bool
    maskable: bool

    @property
    def stride_px(self) -> int:
        """The least growth of the window that adds whole elements to every array."""
        return math.lcm(*(rate.denominator for rates in self.rates for rate in rates.values()))


def same_steps(first: Graph, second: Graph) -> bool:
    """Say whether two graphs have the same operations in the same order."""
    layout = ("dimension_numbers", "permutation")
    one, other = (
        [(n.name, len(n.shape), *map(n.params.get, layout)) for n in graph.steps]
        for graph in (first, second)
    )
    return one == other


def compare(small: Graph, large: Graph, axis: int) -> Scaling | None:
    """Compare graphs whose windows differ along one axis.

    Returns None if their operations differ, or the difference is no multiple of the stride.
    """
    if not same_steps(small, large):
        return None
    short, long = small.window.shape[axis], large.window.shape[axis]
    pairs = list(zip(small.steps, large.steps, strict=True))
    rates = {
        a: {d: Fraction(m - n, long - short) for d, (n, m) in _both(a.shape, b.shape) if n != m}
        for a, b in pairs
    }
    every = [rate for by_dim in rates.values() for rate in by_dim.values()]
    if any(rate.numerator > 1 and rate.denominator > 4 for rate in every):
        return None  # lengths were rounded
    changed = {
        step: a.name == "literal"
        and jnp.issubdtype(a.dtype, jnp.floating)
        and math.isclose(float(a.value) * long, float(b.value) * short, rel_tol=1e-6)
        for step, (a, b) in enumerate(pairs)
        if a.value is not b.value and a.shape == b.shape
        if array_digest(a.value) != array_digest(b.value)
    }
    maskable = all(changed.values()) and all(_maskable(small, large, a, b, rates) for a, b in pairs)
    counts = frozenset(step for step, proportional in changed.items() if proportional)
    scaling = Scaling(list(rates.values()), counts, bool(changed), maskable)
    return scaling if 4 * scaling.stride_px <= long - short else None


def _both(first: Sequence[int], second: Sequence[int]) -> enumerate[tuple[int, int]]:
    return enumerate(zip(first, second, strict=True))


def _maskable(
    small: Graph, large: Graph, node: Node, twin: Node, rates: dict[Node, dict[int, Fraction]]
) -> bool:
    """Say whether the step's result for the short side begins its result for the long side."""
    if node.equation is None:
        return node.name == "window" or not rates[node]
    grows, inputs = rates[node], [rates.get(source, {}) for source in node.inputs]
    if node.tables() and any(a.shape != b.shape for a, b in zip(*_tables(node, twin), strict=True)):
        return _resamples_alike(small, large, node, twin, grows)
    if any(str(node.params[k]) != str(twin.params[k]) for k in node.params if k not in _SIZES):
        return False
    if not grows and not any(inputs):
        return True
    match node.name:
        case "reshape":
            source = node.inputs[0]
            before = [math.prod(source.shape[:dim]) for dim in inputs[0]]
            after = [math.prod(node.shape[:dim]) for dim in grows]
            return before == after and node.params["dimensions"] is None
        case "slice":
            return grows.keys() == inputs[0].keys()
        case "concatenate":
            return node.params["dimension"] not in grows
        case "rev":
            return not grows.keys() & set(node.params["dimensions"])
        case "conv_general_dilated":
            return not inputs[1] and node.params["dimension_numbers"].lhs_spec[1] not in inputs[0]
        case "dot_general":
            return not inputs[0].keys() & set(node.params["dimension_numbers"][0][0])
        case "gather":
            return not inputs[0].keys() & set(node.params["dimension_numbers"].start_index_map)
        case "reduce_sum" | "reduce_max" | "reduce_min":
            return True
        case name if name in REDUCTIONS:
            return not inputs[0].keys() & set(node.params["axes"])
    return node.name in _ANY_LAYOUT


def _tables(*nodes: Node) -> list[list[Node]]:
    return [node.tables() for node in nodes]


def _resamples_alike(
    small: Graph, large: Graph, node: Node, twin: Node, grows: dict[int, Fraction]
) -> bool:
    """Say whether resampling a short array is like resampling it with its last element repeated."""
    (table,), (twin_table,) = _tables(node, twin)
    short, long = small.constant(table), large.constant(twin_table)
    if not grows or short.ndim != 2:
        return False
    if node.name == "gather":
        dim = gathered_dimension(node)
        if dim is None or table is not node.inputs[1]:
            return False
        return np.array_equal(short, long[: len(short)].clip(max=node.inputs[0].shape[dim] - 1))
    summed, batch = node.params["dimension_numbers"]
    dims = summed[node.inputs.index(table)]
    if len(dims) != 1 or batch[0]:
        return False
    short, long = np.moveaxis(short, dims[0], 0), np.moveaxis(long, dims[0], 0)
    folded = np.add.reduceat(long[:, : short.shape[1]], np.arange(len(short)))
    return np.allclose(short, folded, atol=1e-6)
