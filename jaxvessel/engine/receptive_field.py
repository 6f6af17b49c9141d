"""Works out how far a network's outputs can see, from its operations rather than by trying it.

Probing with gradients or impulses misses whatever a ReLU, a max-pool or a zero weight hides on
the probe. Here each element of each array carries the first and the last pixel, along one axis of
the window, that could reach it. `primitive_rules` passes these records from step to step.
"""

import math

import numpy as np

from jaxvessel.engine.graph import Graph, Node
from jaxvessel.engine.primitive_rules import RULES, NotLocalError, Record, along, join_along


def measure_halo(graph: Graph, axis: int) -> int:
    """Return how many pixels at either end of an axis a window gets wrong for lack of context.

    Raises:
        NotLocalError: If that is all of them.
    """
    side, length = graph.window.shape[axis], graph.output.shape[axis]
    record = _records(graph, axis).get(graph.output)
    if record is None:
        raise NotLocalError("its output does not depend on the window")
    record = join_along(record, set(range(record.ndim - 1)) - {axis}).reshape(2, -1)
    positions = np.arange(length) + (side - length) // 2
    reach = np.maximum(record[0] + positions, record[1] - positions)
    padded = np.isposinf(reach)
    depth = np.minimum(positions + 1, side - positions)
    halo = int(max(reach[~padded].max(initial=0), depth[padded].max(initial=0)))
    if 2 * halo >= side:
        raise NotLocalError("its outputs depend on distant pixels, or on their place in the window")
    return halo


def coarsest_step(graph: Graph, axis: int) -> int:
    """Estimate the stride along an axis from the lengths to which the window shrinks."""
    side = graph.window.shape[axis]
    lengths = {max(record.shape[1:], default=1) for record in _records(graph, axis).values()}
    return math.lcm(*(side // n for n in lengths if n > 1 and side % n == 0))


def _records(graph: Graph, axis: int) -> dict[Node, Record]:
    """Return the record along one axis of every step that depends on the window."""
    side, rank = graph.window.shape[axis], len(graph.window.shape)
    positions = np.arange(side, dtype=np.float32).reshape(along(axis, side, rank))
    records = {graph.window: np.stack([-positions, positions])}
    for node in graph.steps:
        if node.from_window and node is not graph.window:
            if node.name not in RULES:
                raise NotLocalError(
                    f"it uses `{node.name}`, which may mix any pixels; if not, give halo_px"
                )
            record = RULES[node.name](graph, node, *map(records.get, node.inputs))
            records[node] = _compact(record)
    return records


def _compact(record: Record) -> Record:
    """Shorten to length 1 each dimension along which a record does not vary."""
    for dim in range(1, record.ndim):
        if record.shape[dim] > 1 and (record == (first := record.take([0], dim))).all():
            record = first
    return record
