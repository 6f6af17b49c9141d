"""Between a model's record and a live Flax network.

A network is an `nnx.Module` for one example. It is built from keyword arguments and `rngs`, and
gives the engine a `tiling` and a `predict(window, inside, backend)`, which turns a window
`(*sides, channels)` and its bool mask `(*sides,)` into probabilities `(*sides, classes)`.
"""

from importlib import import_module
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxvessel.errors import UsageError
from jaxvessel.models.file import Model

_CLASSES = {
    "liskowski": "jaxvessel.models.liskowski:PatchNetwork",
    "unet": "jaxvessel.models.unet:UNet",
}


def new_network(architecture: dict[str, Any], seed: int = 0) -> Any:
    """Build the network of an architecture, with random weights."""
    # Compiled as one program: op by op, every shape of weight would compile on its own. The
    # "rbg" generator compiles several times as fast as the default one.
    return nnx.jit(lambda: _build(architecture, nnx.Rngs(jax.random.key(seed, impl="rbg"))))()


def load_network(model: Model) -> Any:
    """Return the model's network with its weights, which stay on the host as NumPy arrays."""
    network = nnx.eval_shape(lambda: _build(model.architecture, nnx.Rngs(0)))
    for name, variable in _variables(network).items():
        expected, found = variable.get_value(), model.weights.get(name)
        if found is None or found.shape != expected.shape:
            problem = "is missing" if found is None else f"has shape {found.shape}"
            raise UsageError(f"the model's weight {name} {problem}; expected {expected.shape}")
        if not np.isfinite(found).all():
            raise UsageError(f"the model's weight {name} is not finite")
        variable.set_value(found.astype(expected.dtype))
    return network


def weights_of(network: nnx.Module) -> dict[str, np.ndarray]:
    """Return a copy of each of a network's arrays, by its dotted path."""
    return {name: np.array(value.get_value()) for name, value in _variables(network).items()}


def _variables(network: nnx.Module) -> dict[str, Any]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(network)
        if isinstance(node, nnx.Variable)
    }


def _build(architecture: dict[str, Any], rngs: nnx.Rngs) -> Any:
    arguments = dict(architecture)
    name = arguments.pop("name", None)
    if name not in _CLASSES:
        raise UsageError(f"the model's architecture is {name!r}, not one of {list(_CLASSES)}")
    module, attribute = _CLASSES[name].split(":")
    return getattr(import_module(module), attribute)(**arguments, rngs=rngs)
