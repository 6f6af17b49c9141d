"""Fits the choroid network to labelled B-scans."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxvessel.choroid.model import ARCHITECTURE
from jaxvessel.choroid.training.crops import Crop, draw_crop
from jaxvessel.choroid.training.examples import Example, stack_examples
from jaxvessel.models import Model
from jaxvessel.models.networks import load_network, new_network, weights_of
from jaxvessel.training import fit, muon, training_dtype

# For each output. A region has many more pixels in a column than a boundary has.
_LOSS_WEIGHTS = np.array([0.25, 0.8, 1.0, 0.25, 0.05, 0.2], np.float32)
_FIRST_LOGIT = -4.5  # Nearly every pixel is background.


@dataclass(frozen=True)
class Recipe:
    """How long and how fast to train."""

    steps: int = 5000
    batch_size: int = 8
    learning_rate: float = 4e-3
    seed: int = 0


def fit_network(
    examples: Sequence[Example],
    shares: Sequence[float],
    recipe: Recipe,
    *,
    start: Model | None = None,
    about: dict[str, Any],
    checkpoint: Path | None = None,
    validate: Callable[[Model], dict[str, float]] | None = None,
    progress: bool = True,
) -> Model:
    """Train a new network, or go on from `start`. Examples are drawn in proportion to `shares`."""
    architecture = start.architecture if start else ARCHITECTURE
    if start:
        network = load_network(start)
    else:
        network = new_network(architecture, recipe.seed)
        network.head.bias[...] += _FIRST_LOGIT

    def as_model(network: Any, **more: Any) -> Model:
        weights = {name: w.astype(np.float16) for name, w in weights_of(network).items()}
        record = {"target": "choroid", "recipe": asdict(recipe), **about, **more}
        return Model(architecture, weights, about=record)

    data = stack_examples(examples), np.log(shares, dtype=np.float32)
    digest = hashlib.sha256(start.checksum.encode() if start else b"")
    for array in jax.tree.leaves(data):
        digest.update(array.tobytes())
    history = fit(
        network,
        partial(_draw_batch, size=recipe.batch_size),
        _loss,
        data,
        optimizer=muon(recipe.learning_rate, recipe.steps),
        steps=recipe.steps,
        seed=recipe.seed,
        checkpoint=checkpoint,
        identity=f"{recipe} {digest.hexdigest()}",
        validate=validate and (lambda network: validate(as_model(network))),
        progress=progress,
    )
    return as_model(network, history=history)


def _draw_batch(data: tuple[Example, jax.Array], key: jax.Array, *, size: int) -> Crop:
    return jax.vmap(partial(draw_crop, *data))(jax.random.split(key, size))


def _loss(network: Any, batch: Crop) -> jax.Array:
    """Return the cross-entropy, summed down each column and averaged over the columns."""
    logits = jax.vmap(lambda *x: network(*x, training_dtype()))(batch.image, batch.inside)
    errors = optax.sigmoid_binary_cross_entropy(logits, batch.targets) * batch.inside[..., None]
    return jnp.mean((errors.sum(1) * batch.known) @ _LOSS_WEIGHTS)
