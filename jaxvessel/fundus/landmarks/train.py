"""Trains or fine-tunes the model of the disc, the cup, the fovea and the side."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxvessel.cores import usable_cores
from jaxvessel.engine import runtime
from jaxvessel.errors import InputError, UsageError
from jaxvessel.files import local_path
from jaxvessel.fundus.landmarks import network as layout
from jaxvessel.fundus.landmarks.examples import Example, read_example
from jaxvessel.fundus.landmarks.guess import with_guesses
from jaxvessel.fundus.landmarks.strays import stray_examples
from jaxvessel.fundus.landmarks.training_rows import choose_rows
from jaxvessel.fundus.landmarks.validation import validation_scores
from jaxvessel.fundus.landmarks.views import View, close_up_view, whole_view
from jaxvessel.fundus.models import ModelSource, load_fundus_model
from jaxvessel.fundus.provenance import TrainingSet
from jaxvessel.fundus.segment import Segmenter
from jaxvessel.models import Model, save_model
from jaxvessel.models.networks import load_network, new_network, weights_of
from jaxvessel.parallel import ordered_map
from jaxvessel.training import calibrate, fit, muon, training_dtype

# Steps and the peak learning rate.
_TRAINING, _FINE_TUNING = (8000, 2e-3), (400, 4e-4)
_STRAY_SHARE = 0.1  # of the whole views
_CALIBRATION_VIEWS = 48
_INT8_LEEWAY = (1, 1.5, 6, 1, 1)  # by output; of the fovea's faint spot, only the middle is read
_log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def train_landmarks(
    index: PathLike,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    start_from: ModelSource | None = None,
    datasets: list[str] | None = None,
    validation_share: float = 0.1,
    seed: int = 0,
    steps: int | None = None,
    batch_size: int = 4,
    learning_rate: float | None = None,
    progress: bool = True,
) -> Model:
    """Train a landmark model on whichever labels each row has, and write the model file `out`.

    An interrupted run resumes from `OUT.checkpoint` when it is started again.

    Args:
        index: A table whose `train` rows have any of `disc`, `cup`, `disc_x` and `disc_y`,
            `fovea_x` and `fovea_y`, and `laterality`. With `labels`, a folder of photographs.
        out: The model file to write.
        labels: A folder of disc masks that are named after the photographs.
        start_from: A landmark model to fine-tune, which also supplies the missing labels. Or a
            model of the disc alone, to which the other outputs are added.
        datasets: Use only these values of the index's `dataset` column.
        validation_share: The share of each dataset's labelled rows that only scores the run.
        seed: Seeds the weights, the views and the rows held back.
        steps: By default 400 to fine-tune, and otherwise 8,000.
        batch_size: A step has so many views of the whole field, and as many of the disc.
        learning_rate: The peak. By default 0.0004 to fine-tune, and otherwise 0.002.
        progress: Show a progress bar, if there is a terminal.
    """
    out = local_path(out)
    runtime.prepare()
    parent = None if start_from is None else load_fundus_model(start_from, "disc")
    teacher = parent if parent and layout.finds_landmarks(parent) else None
    usual_steps, usual_rate = _FINE_TUNING if teacher else _TRAINING
    steps = usual_steps if steps is None else steps
    learning_rate = usual_rate if learning_rate is None else learning_rate
    if min(steps, batch_size, learning_rate) <= 0:
        raise UsageError("steps, batch size and learning rate must be above zero")
    fitted, held, unlabelled = choose_rows(index, labels, datasets, validation_share, seed)
    unlabelled = unlabelled if teacher else []
    _log.info("Training on %d labelled photographs, validating on %d", len(fitted), len(held))
    examples = list(ordered_map(read_example, fitted + unlabelled, usable_cores()))
    checks = list(ordered_map(read_example, held, usable_cores())) or examples[:100]
    if not any(e.centre is not None or e.fovea is not None or e.side for e in examples):
        raise InputError(f"{labels or index}: every label picture is black all over")
    if teacher:
        guess = partial(with_guesses, segmenter=Segmenter(teacher))
        examples = list(ordered_map(guess, examples, usable_cores()))
    elif missing := [
        n for n in ("disc", "cup", "fovea") if all(getattr(e, n) is None for e in examples)
    ]:
        raise UsageError(
            f"{index}: no train row labels the {' or the '.join(missing)}, and a new landmark "
            "model needs all three. Fine-tune with --from disc, or use --recipe disc"
        )
    sampler = _Sampler(examples, [row.dataset for row in fitted + unlabelled])

    ancestors = TrainingSet.of_models([parent] if parent else [])
    about = {
        "target": "disc",
        "outputs": list(layout.OUTPUTS),
        "recipe": {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate},
        "seed": seed,
        "started_from": parent.checksum if parent else None,
        "trained_on": dict(Counter(row.dataset for row in fitted)),
        "unlabelled": dict(Counter(row.dataset for row in unlabelled)),
        "validated_on": dict(Counter(row.dataset for row in held)),
        "guessed": dict(Counter(name for e in examples for name in sorted(e.guessed))),
        "training_set": (ancestors | TrainingSet.of_rows(fitted + held + unlabelled)).to_json(),
    }

    def model_of(network: Any) -> Model:
        sizes = {"diameter_px": [layout.WHOLE_PX] * 2}
        return Model(layout.ARCHITECTURE, weights_of(network), sizes, 0.5, about)

    network = load_network(teacher) if teacher else _first_network(parent, seed)
    checkpoint = Path(f"{os.fspath(out)}.checkpoint")
    history = fit(
        network,
        lambda _, key: sampler.on_device(key, batch_size),
        _loss,
        (),
        optimizer=muon(learning_rate, steps),
        steps=steps,
        seed=seed,
        checkpoint=checkpoint,
        identity=_identity(about, examples),
        validate=lambda network: validation_scores(model_of(network), checks),
        validations=2,
        in_parts=True,
        progress=progress,
    )
    model = replace(model_of(network), about=about | {"history": history})
    wholes, close_ups = sampler.draw([seed], _CALIBRATION_VIEWS)
    views = [*zip(*wholes[:2], strict=True), *zip(*close_ups[:2], strict=True)]
    model = calibrate(model, views, _INT8_LEEWAY)
    save_model(model, out)
    checkpoint.unlink()
    return model


class _Sampler:
    """Draws batches. A dataset counts for a low power of its size, and scarce labels for more."""

    def __init__(self, examples: list[Example], datasets: list[str]) -> None:
        def shares(worth: Callable[[Example], float], power: float) -> np.ndarray:
            kinds = [(dataset, worth(e)) for dataset, e in zip(datasets, examples, strict=True)]
            sizes = Counter(kinds)
            weights = np.array([kind[1] * sizes[kind] ** (power - 1) for kind in kinds])
            return weights / (weights.sum() or 1)

        strays = stray_examples()
        whole = (1 - _STRAY_SHARE) * shares(_worth_as_a_whole, 0.5)
        self.examples = examples + strays
        self.whole = np.r_[whole, np.full(len(strays), _STRAY_SHARE / len(strays))]
        self.close_up = shares(_worth_close_up, 0.25)
        if not self.close_up.any():
            raise UsageError("no disc is outlined in these photographs, by a label or by the model")

    def draw(self, entropy: Any, count: int) -> tuple[View, View]:
        """Return a stack of whole views and one of close-ups, both with the outputs last."""
        random = np.random.default_rng(np.asarray(entropy).tolist())

        def stack(make: Callable[..., View], shares: np.ndarray) -> View:
            chosen = random.choice(len(shares), count, p=shares)
            views = [make(self.examples[index], random) for index in chosen]
            return View(*map(np.stack, zip(*views, strict=True)))

        return stack(whole_view, self.whole), stack(close_up_view, self.close_up)

    def on_device(self, key: Array, count: int) -> tuple[View, View]:
        draw = partial(self.draw, count=count)
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), draw([0]))
        return jax.pure_callback(draw, shapes, jax.random.key_data(key))


def _is_labelled(example: Example, name: str) -> bool:
    return getattr(example, name) is not None and name not in example.guessed


def _worth_as_a_whole(example: Example) -> float:
    if example.fovea is None:
        return 0.7
    return 2.5 if _is_labelled(example, "fovea") else 1.5


def _worth_close_up(example: Example) -> float:
    if example.disc is None or example.centre is None:
        return 0
    return 3 if _is_labelled(example, "cup") else 1 if _is_labelled(example, "disc") else 0.1


def _loss(network: Any, batch: Sequence[View]) -> Array:
    def error(view: View) -> Array:
        logits = jax.vmap(partial(network, dtype=training_dtype()))(view.pixels, view.inside)
        errors = optax.sigmoid_binary_cross_entropy(jnp.moveaxis(logits, -1, 1), view.labels)
        return (errors * view.weights).sum() / view.inside.size

    return jnp.asarray(sum(map(error, batch)))


def _first_network(disc_model: Model | None, seed: int) -> Any:
    """Return a new network. Given a model of the disc alone, it starts by finding the same disc."""
    network = new_network(layout.ARCHITECTURE, seed)
    if disc_model is None:
        return network
    weights = weights_of(network)
    for name, array in weights.items():
        old = disc_model.weights.get(name)
        if name.startswith("head"):
            array[...] = 0
            array[..., [layout.DISC, layout.CUP]] = old
        elif old is None:  # an added pair of convolutions whose second is zero changes nothing
            array *= int(name.split(".")[-2]) % 2 == 0
        elif old.shape == array.shape:
            array[...] = old
        else:
            raise UsageError("a landmark model can start only from the network of --recipe disc")
    weights["head.bias"][layout.FOVEA] = -5
    return load_network(Model(layout.ARCHITECTURE, weights))


def _identity(about: dict[str, Any], examples: list[Example]) -> str:
    digest = hashlib.sha256(repr(about).encode())
    for example in examples:
        for label in example.disc, example.cup, example.centre, example.fovea, example.side:
            digest.update(np.asarray("" if label is None else label).tobytes())
    return digest.hexdigest()
