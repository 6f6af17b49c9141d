"""The optax loop that trains every network."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from jaxvessel.cores import usable_cores
from jaxvessel.engine import runtime
from jaxvessel.errors import UsageError
from jaxvessel.models import Model, load_model, save_model
from jaxvessel.training.crops import release_pages

_CHECKPOINT_EVERY_S = 60
_LOOK_EVERY_STEPS = 20  # reading the loss makes the host wait for the device
_log = logging.getLogger(__name__)


def fit(
    network: nnx.Module,
    draw: Callable[[Any, jax.Array], Any],
    loss: Callable[[Any, Any], jax.Array],
    data: Any,
    *,
    optimizer: Any,
    steps: int,
    seed: int = 0,
    checkpoint: Path | None = None,
    identity: str = "",
    validate: Callable[[Any], dict[str, float]] | None = None,
    validations: int = 5,
    progress: bool = True,
    in_parts: bool = False,
) -> list[dict[str, float]]:
    """Train the network's parameters in place.

    A step's batch depends only on the seed and the step's number, so a run that resumes ends
    with the same weights as one that was never stopped.

    Args:
        network: The network to train.
        draw: `(data, key) -> batch`, any pytree of arrays. It runs on the device.
        loss: `(network, batch) -> scalar`.
        data: Any pytree of arrays. It is copied to the device once.
        optimizer: An optax transformation. It sees the parameters as a list of arrays.
        steps: Steps in the whole run.
        seed: Seeds the batches.
        checkpoint: A file that is written every minute and at the end, and resumed from.
        identity: Describes the data and settings. A checkpoint of another run is refused.
        validate: Scores the network, by name of score.
        validations: How many times to validate, evenly spaced and ending at the last step.
        progress: Show a progress bar, if there is a terminal.
        in_parts: The loss is a mean over the batch's first axis, so a CPU may take a few examples
            at a time. Their activations then stay in its cache.

    Returns:
        At each validation, the `step`, the mean `loss` since the last one, and the scores.

    Example:
        >>> line, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), np.float32([[-1], [1]])
        >>> def draw(data, key): return jax.random.choice(key, data, (8,))
        >>> def loss(network, batch): return ((network(batch) - 3 * batch) ** 2).mean()
        >>> _ = fit(line, draw, loss, x, optimizer=optax.sgd(0.2), steps=40, progress=False)
        >>> round(line.kernel[...].item(), 2)
        3.0
    """
    if steps < 1:
        raise UsageError(f"training needs at least 1 step, not {steps}")
    runtime.prepare()
    graph, parameters, *fixed = nnx.split(network, nnx.Param, ...)
    weights, tree = jax.tree.flatten(parameters)

    # A program of its own. Otherwise XLA repeats the augmentation inside each layer that reads it.
    @jax.jit
    def batch_at(data: Any, root: jax.Array, step: int) -> Any:
        return draw(data, jax.random.fold_in(root, step))

    @partial(jax.jit, donate_argnums=0)
    def advance(state: Any, fixed: Any, batch: Any) -> Any:
        def objective(weights: list[jax.Array], batch: Any) -> jax.Array:
            live = nnx.merge(graph, jax.tree.unflatten(tree, weights), *fixed)
            return loss(live, batch)

        weights, moments = state
        slope = partial(jax.value_and_grad(objective), weights)
        by_parts = in_parts and jax.default_backend() == "cpu"
        value, gradients = _mean_over_parts(slope, batch) if by_parts else slope(batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    state = jax.jit(lambda weights: (weights, optimizer.init(weights)))(weights)
    run = {"name": "checkpoint", "steps": steps, "seed": seed, "identity": identity}
    history: list[dict[str, float]] = []
    start = 0
    if checkpoint and checkpoint.exists():
        state, start, history = _restore(checkpoint, run, state)
        _log.info("Resuming from step %d of %d", start, steps)
    fixed, on_device, root = jax.device_put((fixed, data, jax.random.key(seed)))
    stops = {math.ceil(steps * (index + 1) / validations) for index in range(validations)}
    losses, saved_at = [], time.monotonic()

    def publish() -> None:
        # Copies, because the next step overwrites the state in place.
        nnx.update(network, jax.tree.unflatten(tree, [np.array(w) for w in state[0]]))

    hidden = None if progress else True
    with tqdm(total=steps, initial=start, unit="step", disable=hidden) as bar:
        for step in range(start + 1, steps + 1):
            state, value = advance(state, fixed, batch_at(on_device, root, step))
            bar.update()
            release_pages(data)
            if step % _LOOK_EVERY_STEPS and step not in stops:
                continue
            losses.append(float(value))
            if not math.isfinite(losses[-1]):
                raise UsageError(f"training diverged by step {step}; lower the learning rate")
            bar.set_postfix(loss=f"{np.mean(losses[-20:]):.4f}", refresh=False)
            if step in stops:
                publish()
                scores = validate(network) if validate else {}
                history.append({"step": step, "loss": float(np.mean(losses)), **scores})
                losses.clear()
                with tqdm.external_write_mode():
                    _log.info(", ".join(f"{k} {v:.6g}" for k, v in history[-1].items()))
            if checkpoint and (step in stops or time.monotonic() > saved_at + _CHECKPOINT_EVERY_S):
                arrays = {str(i): np.asarray(leaf) for i, leaf in enumerate(jax.tree.leaves(state))}
                save_model(Model(run, arrays, about={"step": step, "history": history}), checkpoint)
                saved_at = time.monotonic()
    publish()
    return history


def _mean_over_parts(function: Callable[[Any], Any], batch: Any) -> Any:
    """Average a function over equal parts of a batch, each with an example for every core."""
    size = len(jax.tree.leaves(batch)[0])
    part = next(n for n in range(min(size, max(2, usable_cores())), size + 1) if size % n == 0)
    parts = jax.tree.map(lambda x: x.reshape(-1, part, *x.shape[1:]), batch)
    return jax.tree.map(lambda x: x.mean(0), jax.lax.map(function, parts))


def _restore(path: Path, run: dict[str, Any], state: Any) -> tuple[Any, int, list[Any]]:
    saved = load_model(path)
    leaves, tree = jax.tree.flatten(state)
    shapes = {name: array.shape for name, array in saved.weights.items()}
    if saved.architecture != run or shapes != {str(i): a.shape for i, a in enumerate(leaves)}:
        raise UsageError(
            f"{path}: this checkpoint comes from other data or settings. "
            "Repeat those to resume, or delete it to start again."
        )
    arrays = [jax.numpy.array(saved.weights[str(index)]) for index in range(len(leaves))]
    return jax.tree.unflatten(tree, arrays), saved.about["step"], saved.about["history"]
