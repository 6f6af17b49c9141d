"""Runs a network's graph again, masked beyond the image and with our kernels where they fit."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxvessel.engine.convolutions import Layer
from jaxvessel.engine.graph import POOLS, Graph, Node, gathered_dimension
from jaxvessel.engine.scaling import Scaling

_KEEP_ZEROS = ("reshape", "squeeze", "transpose", "concatenate")


def run_graph(
    graph: Graph,
    layers: dict[Node, Layer],
    scalings: Sequence[Scaling],
    weights: Sequence[Array],
    window: Array,
    image_px: Array,
) -> Array:
    """Compute the graph's output.

    Args:
        graph: The network, traced for this window.
        layers: Convolutions to run on our kernels, by the last node that each one replaces.
        scalings: One for each axis, or none if the image fills the window.
        weights: Values for `graph.weights`.
        window: `(*sides, channels)`.
        image_px: int `(axes,)`: how much of each side is image, counted from its start.
    """
    # For each step, the length of the image's part in the dimensions that follow the window.
    lengths: dict[Node, dict[int, Array]] = {node: {} for node in graph.nodes}
    values: dict[Node, Any] = {
        graph.window: window,
        **dict(zip(graph.weights, weights, strict=True)),
    }
    for axis, scaling in enumerate(scalings):
        side = graph.window.shape[axis]
        for step, (node, rates) in enumerate(zip(graph.steps, scaling.rates, strict=True)):
            for dim, rate in rates.items():
                missing = (side - image_px[axis]) * rate.numerator // rate.denominator
                lengths[node][dim] = node.shape[dim] - missing
            if step in scaling.counts:
                count = values.get(node, node.value) * image_px[axis].astype(float) / side
                values[node] = count.astype(node.dtype)

    replaced = {node for layer in layers.values() for node in layer.nodes}
    zero_beyond: set[Node] = set()
    for node in graph.nodes:
        if layer := layers.get(node):
            parts = [
                _fill(values[source], {} if source in zero_beyond else lengths[source], 0)
                for source in layer.sources
            ]
            values[node] = layer.run(parts, values, lengths[layer.nodes[0]])
            zero_beyond.add(node)
        elif node not in values and node not in replaced:
            operands = [values[source] for source in node.inputs]
            values[node] = node.apply(*_masked(node, operands, lengths))
            if node.name in _KEEP_ZEROS and zero_beyond.issuperset(node.inputs):
                zero_beyond.add(node)
    return values[graph.output]


def _masked(node: Node, operands: list[Any], lengths: dict[Node, dict[int, Array]]) -> list[Any]:
    """Put beyond the image whatever this operation would have found there if the array ended."""
    tables = node.tables()
    place = int(bool(tables) and node.inputs[0] in tables)
    if not operands or not (ends := lengths[node.inputs[place]]):
        return operands
    x, name, params = operands[place], node.name, node.params
    if name == "conv_general_dilated":
        x = _fill(x, ends, 0)
    elif name == "pad":
        x = _fill(x, ends, operands[1])
    elif name in POOLS:
        x = _fill(x, {d: n for d, n in ends.items() if params["padding"][d][1]}, _neutral(node))
    elif name in ("reduce_sum", "reduce_max", "reduce_min"):
        x = _fill(x, {d: n for d, n in ends.items() if d in params["axes"]}, _neutral(node))
    elif tables:
        dims = (
            [gathered_dimension(node)]
            if name == "gather"
            else params["dimension_numbers"][0][place]
        )
        for dim in ends.keys() & set(dims):
            x = _fill(x, {dim: ends[dim]}, lax.dynamic_index_in_dim(x, ends[dim] - 1, dim))
    return [*operands[:place], x, *operands[place + 1 :]]


def _neutral(node: Node) -> Any:
    if node.name.endswith("sum"):
        return 0
    if jnp.issubdtype(node.dtype, jnp.integer):
        return jnp.iinfo(node.dtype).min if node.name.endswith("max") else jnp.iinfo(node.dtype).max
    return -jnp.inf if node.name.endswith("max") else jnp.inf


def _fill(x: Array, lengths: dict[int, Array], value: Any) -> Array:
    if not lengths:
        return x
    within = (lax.broadcasted_iota(jnp.int32, x.shape, dim) < n for dim, n in lengths.items())
    return jnp.where(reduce(jnp.logical_and, within), x, jnp.asarray(value, x.dtype))
