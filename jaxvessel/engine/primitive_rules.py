"""For each of JAX's primitives, a rule that says which pixels of the window can reach its result.

A rule takes the record of each input, or None for a constant, and returns that of the result.
A record is an array `(2, *shape)` of minus the first and of the last position, so that joining
two records is a maximum. Along a dimension where it does not vary it has length 1, which keeps it
small. -inf means no pixel, and +inf means the padding beyond the window.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from jaxvessel.engine.graph import ELEMENTWISE, POOLS, REDUCTIONS, Graph, Node, gathered_dimension

Record = np.ndarray
_NOTHING, _PADDING = -np.inf, np.inf
_MOST_VIEWS = 8
_MOST_ELEMENTS = 2**24  # a record grows beyond this only where all pixels meet, as in attention


class NotLocalError(Exception):
    """An operation may depend on the whole window. The message says which."""


def along(dim: int, length: int, rank: int) -> list[int]:
    """Return a shape of this rank that is 1 in every dimension but `dim`."""
    return [length if other == dim else 1 for other in range(rank)]


def _varies(record: Record | None, dim: int) -> bool:
    return record is not None and record.shape[dim + 1] > 1


def _check_size(shape: Iterable[int]) -> None:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise NotLocalError("it relates all pixels to each other, as attention does")


def _join(records: Iterable[Record | None]) -> Record:
    present = [record for record in records if record is not None]
    _check_size(np.broadcast_shapes(*(record.shape for record in present))[1:])
    return reduce(np.maximum, present)


def join_along(record: Record, dims: Iterable[int]) -> Record:
    """Return the record of an operation that mixes all the elements along these dimensions."""
    return record.max(tuple(dim + 1 for dim in dims), keepdims=True, initial=_NOTHING)


def _without(record: Record, dims: Sequence[int]) -> Record:
    return join_along(record, dims).squeeze(tuple(dim + 1 for dim in dims))


def _spread(record: Record, lengths: dict[int, int]) -> Record:
    shape = [lengths.get(dim, length) for dim, length in enumerate(record.shape[1:])]
    _check_size(shape)
    return np.broadcast_to(record, (2, *shape))


def _transposed(record: Record, order: Iterable[int]) -> Record:
    return record.transpose(0, *(dim + 1 for dim in order))


def _elementwise(graph: Graph, node: Node, *records: Record | None) -> Record:
    rank = len(node.shape)
    record = _join(r if r is None or r.ndim > 1 else r.reshape(2, *rank * [1]) for r in records)
    for source in node.inputs:
        dims = [dim for dim in range(len(source.shape)) if _varies(record, dim)]
        if source.from_window or not any(_may_vary(source, dim) for dim in dims):
            continue
        # A constant that changes along the axis ties those outputs to their place. An average
        # pool's counts do so at the ends, and a position embedding everywhere.
        dim = max(dims, key=lambda dim: _extent(record, dim))
        if _may_vary(source, dim):
            values = np.moveaxis(graph.constant(source), dim, 0).reshape(source.shape[dim], -1)
            unusual = (values != values[len(values) // 2]).any(1)
            record = np.where(unusual.reshape(1, *along(dim, -1, rank)), _PADDING, record)
    return record


def _extent(record: Record, dim: int) -> float:
    """Return how many pixels a dimension spans. One within a block of pixels spans few."""
    last = np.moveaxis(record[1], dim, 0).reshape(record.shape[dim + 1], -1)
    finite = np.isfinite(last)
    return (last.max(0, where=finite, initial=0) - last.min(0, where=finite, initial=np.inf)).max()


def _may_vary(constant: Node, dim: int) -> bool:
    if constant.shape[dim] == 1:
        return False
    if constant.name == "broadcast_in_dim":
        dims = list(constant.params["broadcast_dimensions"])
        return dim in dims and _may_vary(constant.inputs[0], dims.index(dim))
    return True


def _broadcast(graph: Graph, node: Node, record: Record) -> Record:
    lengths = dict(zip(node.params["broadcast_dimensions"], record.shape[1:], strict=True))
    return record.reshape(2, *(lengths.get(dim, 1) for dim in range(len(node.shape))))


def _reshape(graph: Graph, node: Node, record: Record) -> Record:
    old = node.inputs[0].shape
    if order := node.params.get("dimensions") if node.name == "reshape" else None:
        record, old = _transposed(record, order), tuple(old[dim] for dim in order)
    shape = len(node.shape) * [1]
    for sources, targets in _groups(old, node.shape):
        if any(_varies(record, dim) for dim in sources):
            record = _spread(record, {dim: old[dim] for dim in sources})
            for dim in targets:
                shape[dim] = node.shape[dim]
    return record.reshape(2, *shape)


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of old and of new dimensions that hold the same elements."""
    old_ends, new_ends = np.cumprod(old), np.cumprod(new)
    start = 1
    for end in np.intersect1d(old_ends, new_ends):
        sources = [dim for dim, at in enumerate(old_ends) if start < at <= end]
        yield sources, [dim for dim, at in enumerate(new_ends) if start < at <= end]
        start = end


def _slice(graph: Graph, node: Node, record: Record) -> Record:
    params = node.params
    steps = params["strides"] or len(node.shape) * [1]
    parts = map(slice, params["start_indices"], params["limit_indices"], steps)
    return record[:, *(part if _varies(record, d) else slice(None) for d, part in enumerate(parts))]


def _dynamic_slice(
    graph: Graph, node: Node, record: Record | None, *starts: Record | None
) -> Record:
    if record is None or any(start is not None for start in starts):
        raise NotLocalError("it slices at places that depend on the pixels")
    for dim, (length, start) in enumerate(zip(node.shape, node.inputs[1:], strict=True)):
        if _varies(record, dim) and length < record.shape[dim + 1]:
            first = int(np.clip(graph.constant(start), 0, record.shape[dim + 1] - length))
            record = record.take(range(first, first + length), dim + 1)
    return record


def _concatenate(graph: Graph, node: Node, *records: Record | None) -> Record:
    dim = node.params["dimension"]
    along_pixels = any(_varies(record, dim) for record in records)
    # Channels are joined at once. A few views in a batch, such as mirror images, are kept apart.
    if not along_pixels and (
        dim > 0 or node.shape[0] > _MOST_VIEWS or any(r is None for r in records)
    ):
        return _elementwise(graph, node, *records)
    others = dict(
        enumerate(_join(join_along(r, [dim]) for r in records if r is not None).shape[1:])
    )
    padding = np.full((2, *len(node.shape) * [1]), _PADDING, np.float32)
    pieces = [
        _spread(padding if record is None else record, others | {dim: source.shape[dim]})
        for source, record in zip(node.inputs, records, strict=True)
    ]
    return np.concatenate(pieces, dim + 1)


def _padded(record: Record, dim: int, low: int, high: int, dilation: int) -> Record:
    """Spread the elements `dilation` apart and pad them. The gaps go on through the padding."""
    count = record.shape[dim + 1]
    places, gaps = np.divmod(np.arange(-low, (count - 1) * dilation + 1 + high), dilation)
    shape = (1, *along(dim, -1, record.ndim - 1))
    record = record.take(places, dim + 1, mode="clip")
    record = np.where(((places < 0) | (places >= count)).reshape(shape), _PADDING, record)
    return np.where((gaps > 0).reshape(shape), _NOTHING, record)


def _pad(graph: Graph, node: Node, record: Record | None, value: Record | None) -> Record:
    if record is None or value is not None:
        raise NotLocalError("it pads with a value that depends on the pixels")
    for dim, (low, high, interior) in enumerate(node.params["padding_config"]):
        if _varies(record, dim):
            record = _padded(record, dim, low, high, interior + 1)
    return record


def _slide(
    record: Record,
    dims: Iterable[int],
    taps: Iterable[int],
    strides: Iterable[int],
    paddings: Iterable[tuple[int, int]],
    input_dilations: Iterable[int],
    tap_dilations: Iterable[int],
) -> Record:
    settings = zip(dims, taps, strides, paddings, input_dilations, tap_dilations, strict=True)
    for dim, count, stride, (low, high), input_dilation, tap_dilation in settings:
        if _varies(record, dim):
            record = _padded(record, dim, low, high, input_dilation)
            starts = np.arange(0, record.shape[dim + 1] - (count - 1) * tap_dilation, stride)
            record = _join(
                record.take(starts + tap * tap_dilation, dim + 1) for tap in range(count)
            )
    return record


def _convolution(graph: Graph, node: Node, record: Record | None, kernel: Record | None) -> Record:
    params = node.params
    if record is None or kernel is not None or params["batch_group_count"] > 1:
        raise NotLocalError("it convolves with a kernel that depends on the pixels")
    source, weights, target = params["dimension_numbers"]
    taps = [node.inputs[1].shape[dim] for dim in weights[2:]]
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    record = _slide(join_along(record, source[1:2]), source[2:], taps, *(params[n] for n in names))
    return _transposed(record, (source[target.index(dim)] for dim in range(len(target))))


def _pool(graph: Graph, node: Node, record: Record) -> Record:
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return _slide(record, range(len(node.shape)), *(node.params[name] for name in names))


def _reduction(graph: Graph, node: Node, record: Record) -> Record:
    dims = node.params["axes"]
    for dim in dims:
        if _varies(record, dim) and node.inputs[0].shape[dim] >= max(graph.window.shape[:-1]):
            raise NotLocalError("it takes statistics of the whole window, as normalisation does")
    return _without(record, dims)


def _product(graph: Graph, node: Node, *records: Record | None) -> Record:
    summed, batch = node.params["dimension_numbers"]
    free = [
        [dim for dim in range(len(source.shape)) if dim not in (*summed[side], *batch[side])]
        for side, source in enumerate(node.inputs)
    ]
    results = []
    for side, record in enumerate(records):
        if record is None:
            continue
        other, mixed = node.inputs[1 - side], any(_varies(record, dim) for dim in summed[side])
        record = _transposed(record, (*summed[side], *batch[side], *free[side]))
        matrix = len(other.shape) == 2 and len(summed[side]) == 1 and not batch[side]
        if mixed and matrix and other in node.tables():
            # A matrix that resamples the axis: each output sees the inputs that have weight.
            used = np.moveaxis(graph.constant(other) != 0, summed[1 - side][0], 1)
            record = np.stack([record[:, row].max(1, initial=_NOTHING) for row in used], -1)
            results.append(record if side == 0 else np.moveaxis(record, -1, 1))
            continue
        paired = range(len(summed[side]), len(summed[side]) + len(batch[side]))
        if records[1 - side] is None and any(_varies(record, dim) for dim in paired):
            raise NotLocalError("its weights differ from place to place")
        record = _without(record, range(len(summed[side])))
        at = record.ndim if side == 0 else 1 + len(batch[0])
        results.append(np.expand_dims(record, tuple(range(at, at + len(free[1 - side])))))
    return _join(results)


def _gather(graph: Graph, node: Node, record: Record | None, index: Record | None) -> Record:
    numbers, (source, indices) = node.params["dimension_numbers"], node.inputs
    offsets = [dim + 1 for dim in numbers.offset_dims]
    if record is None and index is not None and not numbers.operand_batching_dims:  # a lookup table
        return np.expand_dims(_without(index, [len(indices.shape) - 1]), offsets)
    if record is None or index is not None or (dim := gathered_dimension(node)) is None:
        raise NotLocalError("it gathers pixels in a way that may mix any of them")
    places = graph.constant(indices)[..., 0] if _varies(record, dim) else np.zeros((), int)
    places = places.reshape(places.shape or (len(indices.shape) - 1) * [1])
    record = np.moveaxis(record, dim + 1, -1).take(places, -1, mode="clip")
    return np.moveaxis(record, range(1, len(source.shape)), offsets)


def _scatter(
    graph: Graph, node: Node, record: Record | None, index: Record | None, update: Record | None
) -> Record:
    """Follow `x.at[..., channel].set(update)`."""
    numbers, last = node.params["dimension_numbers"], len(node.shape) - 1
    if (
        index is not None
        or tuple(numbers.scatter_dims_to_operand_dims) != (last,)
        or tuple(numbers.update_window_dims)[:last] != tuple(range(last))
        or node.inputs[2].shape[:last] != node.shape[:last]
    ):
        raise NotLocalError("it sets or adds to pixels in a way that may mix any of them")
    if update is not None:
        update = _without(update, range(last, update.ndim - 1))[..., None]
    if node.inputs[0].from_window or not any(_may_vary(node.inputs[0], d) for d in range(last)):
        return _join([record, update])
    raise NotLocalError("its outputs depend on their place in the window")


def _running(graph: Graph, node: Node, *records: Record | None) -> Record:
    return join_along(_join(records), [node.params["dimension" if node.name == "sort" else "axis"]])


RULES: dict[str, Callable[..., Record]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _running),
    **dict.fromkeys(["sort", "top_k"], _running),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-mul"], _scatter),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda graph, node, record: _transposed(record, node.params["permutation"]),
    "rev": lambda graph, node, record: np.flip(
        record, tuple(d + 1 for d in node.params["dimensions"])
    ),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "concatenate": _concatenate,
    "pad": _pad,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "gather": _gather,
}
