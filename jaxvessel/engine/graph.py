"""A function of one window as a flat graph of JAX's primitives, which can be read and run again."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, jaxpr_as_fun

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy copy_p cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg not or
    pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
POOLS = frozenset(["reduce_window_max", "reduce_window_min", "reduce_window_sum"])
REDUCTIONS = frozenset(
    [*(f"reduce_{how}" for how in ("sum", "prod", "max", "min", "and", "or")), "argmax", "argmin"]
)
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_MOST_UNROLLED = 48  # a longer scan runs over pixels rather than over layers


@dataclass(eq=False, repr=False)
class Node:
    """One array: the "window", a "weight", a scalar "literal", or the result of a primitive."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    inputs: Sequence["Node"] = ()
    equation: Any = None
    index: int = 0  # among the primitive's results
    value: Any = None  # of a weight or a literal
    from_window: bool = False
    from_weights: bool = False

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params if self.equation else {}

    def apply(self, *operands: Any) -> Any:
        """Compute this node from the values of its inputs."""
        if self.equation is None:
            return self.value
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return result[self.index] if primitive.multiple_results else result

    def tables(self) -> list["Node"]:
        """Return the inputs that are indices or weights of a resampling, such as `resize` makes."""
        if self.name not in ("gather", "dot_general") or not self.from_window:
            return []
        return [node for node in self.inputs if not (node.from_window or node.from_weights)]


@dataclass(eq=False)
class Graph:
    """The nodes from a window to an output."""

    window: Node
    output: Node
    _constants: dict[Node, np.ndarray] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that the output needs, each after its inputs."""
        return _in_order([self.output], lambda node: node.inputs)

    @cached_property
    def steps(self) -> list[Node]:
        """The same without the making of tables, so that windows of all sizes have alike steps."""
        return _in_order(
            [self.output], lambda node: [n for n in node.inputs if n not in node.tables()]
        )

    @cached_property
    def weights(self) -> list[Node]:
        return [node for node in self.nodes if node.name == "weight"]

    def constant(self, node: Node) -> np.ndarray:
        """Return the value of a node that does not depend on the window."""
        if node.equation is None:
            return np.asarray(node.value)
        if node not in self._constants:
            # All the tables at once, since each evaluation is a compilation.
            tables = [table for step in self.steps for table in step.tables()]
            wanted = tables if node in tables else [node]

            def constants() -> list[Array]:
                values: dict[Node, Any] = {}
                for part in _in_order(wanted, lambda part: part.inputs):
                    values[part] = part.apply(*(values[source] for source in part.inputs))
                return [values[part] for part in wanted]

            self._constants.update(zip(wanted, jax.device_get(jax.jit(constants)()), strict=True))
        return self._constants[node]

    def digest(self) -> str:
        """Return a hash of the operations, their settings and the weights."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        digest = hashlib.sha256()
        for node in self.nodes:
            inputs = [numbers[source] for source in node.inputs]
            text = f"{node.name} {node.shape} {node.dtype} {inputs} {node.index} {node.params}"
            # Callbacks and loops print addresses and the places of their source.
            digest.update(re.sub(r" at (0x[0-9a-f]+|\S+:\d+)", "", text).encode())
            if node.value is not None:
                digest.update(array_digest(node.value).encode())
        return digest.hexdigest()


def gathered_dimension(node: Node) -> int | None:
    """Return the dimension along which a gather is a plain `take`, or None if it is not one."""
    numbers, shape = node.params["dimension_numbers"], node.inputs[0].shape
    dims = tuple(numbers.start_index_map)
    sizes = tuple(1 if dim in dims else length for dim, length in enumerate(shape))
    plain = dims == tuple(numbers.collapsed_slice_dims) and not numbers.operand_batching_dims
    return dims[0] if plain and len(dims) == 1 and sizes == node.params["slice_sizes"] else None


def array_digest(array: Any) -> str:
    """Return a hash of an array's shape, dtype and values."""
    if jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return hashlib.sha256(f"{array.shape}{array.dtype}".encode() + array.tobytes()).hexdigest()


def trace(function: Callable[[Array], Any], shape: tuple[int, ...], dtype: Any) -> Graph:
    """Trace a function of one array to one array. Nothing is computed or compiled."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(jax.ShapeDtypeStruct(shape, dtype))
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"it returns a {type(result).__name__}; expected one array")
    window = Node("window", shape, jax.dtypes.canonicalize_dtype(dtype), from_window=True)
    return Graph(window, _inline(closed, [window])[0])


def _inline(closed: Any, arguments: Sequence[Node]) -> list[Node]:
    """Return the nodes for the results of a jaxpr that is applied to these nodes."""
    jaxpr = getattr(closed, "jaxpr", closed)
    nodes = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        nodes[variable] = _leaf("weight", variable.aval, value)

    def read(atom: Any) -> Node:
        if isinstance(atom, Literal):
            return _leaf("weight" if np.ndim(atom.val) else "literal", atom.aval, atom.val)
        return nodes[atom]

    for equation in jaxpr.eqns:
        results = _results(equation, [read(atom) for atom in equation.invars])
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _leaf(name: str, aval: Any, value: Any) -> Node:
    return Node(name, aval.shape, aval.dtype, value=value, from_weights=name == "weight")


def _results(equation: Any, inputs: list[Node]) -> list[Node]:
    name, params = equation.primitive.name, equation.params
    if name in ("swap", "addupdate"):
        raise TypeError("it changes its own state")
    if name in _CALLS:
        results = _inline(params[_CALLS[name]], inputs)
        return [_axis_by_axis(*inputs, *results)] if _is_resize(equation) else results
    if name in _SIMPLER and params.get("length", 0) <= _MOST_UNROLLED:
        simpler = jax.make_jaxpr(lambda *arrays: _SIMPLER[name](*arrays, **params))
        return _inline(simpler(*(atom.aval for atom in equation.invars)), inputs)
    if name == "concatenate":
        inputs = [node for node in inputs if node.shape[params["dimension"]]] or inputs
        if len(inputs) == 1:
            return inputs
    sources = {
        "from_window": any(node.from_window for node in inputs),
        "from_weights": any(node.from_weights for node in inputs),
    }
    return [
        Node(name, out.aval.shape, out.aval.dtype, inputs, equation, index, **sources)
        for index, out in enumerate(equation.outvars)
    ]


def _is_resize(equation: Any) -> bool:
    one_to_one = len(equation.invars) == len(equation.outvars) == 1
    return one_to_one and equation.params.get("name") == "_resize"


def _axis_by_axis(source: Node, resized: Node) -> Node:
    """Redo the products of `jax.image.resize` in a fixed order. Its own depends on the sizes."""
    x, tables = resized, {}
    dims = list(range(len(x.shape)))  # where each dimension of the result lies in `x`
    while x is not source and x.name in ("transpose", "dot_general"):
        if x.name == "transpose":
            dims, x = [x.params["permutation"][dim] for dim in dims], x.inputs[0]
            continue
        side, summed = int(x.inputs[0].from_window), x.params["dimension_numbers"][0]
        if not x.tables() or len(x.inputs[side].shape) != 2 or tuple(summed[side]) != (0,):
            return resized
        (at,) = summed[1 - side]
        kept = [dim for dim in range(len(dims)) if dim != at]
        dims = [([*kept, at] if side else [at, *kept])[dim] for dim in dims]
        tables[dims.index(at)], x = x.inputs[side], x.inputs[1 - side]
    if not tables or dims != sorted(dims):
        return resized

    def resize(x: Array, *matrices: Array) -> Array:
        for axis, matrix in zip(sorted(tables), matrices, strict=True):
            x = jnp.moveaxis(jnp.tensordot(matrix, x, (0, axis), precision="highest"), 0, axis)
        return x

    inputs = [x, *(tables[axis] for axis in sorted(tables))]
    shapes = (jax.ShapeDtypeStruct(node.shape, node.dtype) for node in inputs)
    return _inline(jax.make_jaxpr(resize)(*shapes), inputs)[0]


def _unrolled(*arrays: Array, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Array]:
    if "ft_in" in params:  # newer releases of JAX group a scan's arguments in a tree
        num_consts, num_carry, _ = (len(list(group)) for group in params["ft_in"].unpack())
    else:
        num_consts, num_carry = params["num_consts"], params["num_carry"]
    constants, carry = arrays[:num_consts], arrays[num_consts : num_consts + num_carry]
    outputs = {}
    for step in range(length)[:: -1 if reverse else 1]:
        layer = [
            lax.index_in_dim(x, step, keepdims=False) for x in arrays[num_consts + num_carry :]
        ]
        results = jaxpr_as_fun(jaxpr)(*constants, *carry, *layer)
        carry, outputs[step] = results[:num_carry], results[num_carry:]
    return [*carry, *map(jnp.stack, zip(*map(outputs.get, range(length)), strict=True))]


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, b - n, b, axis=axis) for n, b in zip(sizes, ends, strict=True)]


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    for axis, count in enumerate(reps):
        x = lax.concatenate(count * [x], axis)
    return x


# Primitives that are spelled out in others, so that whatever reads a graph needs fewer rules.
_SIMPLER: dict[str, Callable[..., Any]] = {
    "scan": _unrolled,
    "split": _split,
    "tile": _tile,
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}


def _in_order(ends: Iterable[Node], inputs: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """Sort depth first, without recursion, since networks are thousands of operations deep."""
    done: dict[Node, None] = {}
    stack = list(ends)
    while stack:
        if missing := [source for source in inputs(stack[-1]) if source not in done]:
            stack.extend(reversed(missing))
        else:
            done[stack.pop()] = None
    return list(done)
