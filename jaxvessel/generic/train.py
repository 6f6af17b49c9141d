"""Trains a U-Net on images of any kind, at their own scale, bit depth and channels."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvessel import metrics
from jaxvessel.cores import usable_cores
from jaxvessel.engine import Engine, runtime
from jaxvessel.errors import UsageError
from jaxvessel.files import local_path
from jaxvessel.generic.crops import CropSource, calibration_crops, draw_crop, gather
from jaxvessel.generic.examples import Examples
from jaxvessel.generic.model import (
    Classes,
    ModelSource,
    Scaling,
    load_generic_model,
    preprocessing_of,
)
from jaxvessel.models import Model, save_model
from jaxvessel.models.networks import load_network, new_network, weights_of
from jaxvessel.parallel import ordered_map
from jaxvessel.training import calibrate, fit, muon, training_dtype
from jaxvessel.training.crops import pictures_of
from jaxvessel.training.validation import hold_back

_STEPS, _LEARNING_RATE = 1000, 4e-3
_FINE_TUNING_STEPS, _FINE_TUNING_RATE = 400, 1e-3
_FEW_PX = 100  # keeps a sliver of a class from outweighing the rest of a batch
_log = logging.getLogger(__name__)


def train_generic(
    images: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str],
    start_from: ModelSource | None = None,
    validation_share: float = 0.1,
    seed: int = 0,
    steps: int | None = None,
    batch_size: int = 8,
    crop_px: int = 128,
    learning_rate: float | None = None,
    mirror: bool = True,
    progress: bool = True,
) -> Model:
    """Train a U-Net that gives each pixel a class, and write the model file `out`.

    An interrupted run resumes from `OUT.checkpoint` when it is started again.

    Args:
        images: A folder of 2D images that all have the same channels and bit depth.
        out: The model file to write.
        labels: A folder of label pictures that are named after the images.
        start_from: A generic model to fine-tune. The labels may have new classes.
        validation_share: The share of the images that is held back, and scored at the end.
        seed: Seeds the weights, the crops and the images held back.
        steps: Optimiser steps: by default 1,000, or 400 when fine-tuning.
        batch_size: Crops in a step.
        crop_px: Their side, a multiple of 16.
        learning_rate: Its peak: by default 0.004, or 0.001 when fine-tuning.
        mirror: Mirror and turn the crops. Turn it off if a class depends on direction.
        progress: Show a progress bar, if there is a terminal.
    """
    out = local_path(out)
    runtime.prepare()
    parent, scaling, known = (None,) * 3 if start_from is None else load_generic_model(start_from)
    if steps is None:
        steps = _FINE_TUNING_STEPS if parent else _STEPS
    if learning_rate is None:
        learning_rate = _FINE_TUNING_RATE if parent else _LEARNING_RATE
    if min(steps, batch_size, learning_rate) <= 0:
        raise UsageError("steps, batch size and learning rate must be above zero")
    if crop_px < 32 or crop_px % 16:
        raise UsageError("crops must be at least 32 pixels wide, and a multiple of 16")
    examples = Examples(images, labels, scaling, known)
    classes = examples.labels.classes
    fitted, held = _hold_back(examples, validation_share, seed)
    out.parent.mkdir(parents=True, exist_ok=True)
    source = gather(
        ordered_map(examples.image, fitted, usable_cores()),
        ordered_map(examples.labels.__getitem__, fitted, usable_cores()),
        seed,
        out.parent,
    )
    scaling = scaling or Scaling.of_images(pictures_of(source.images), len(source.labels))
    architecture, network = _network(parent, known, len(scaling.mean), classes, seed)
    _log.info(
        "Training on %d images, validating on %d. Channels: %d (%s). Classes: %s",
        *(len(fitted), len(held), len(scaling.mean), scaling.sample_type, ", ".join(classes.names)),
    )

    def draw(source: CropSource, key: Array) -> Any:
        crop = partial(draw_crop, source, scaling=scaling, side_px=crop_px, mirror=mirror)
        return jax.vmap(crop)(jax.random.split(key, batch_size))

    recipe = {"steps": steps, "batch_size": batch_size, "crop_px": crop_px, "mirror": mirror}
    about = {
        "target": "labels",
        "recipe": recipe | {"learning_rate": learning_rate},
        "seed": seed,
        "started_from": parent.checksum if parent else None,
        "trained_on": {"all": len(fitted)},
        "validated_on": {"all": len(held)},
    }
    identity = hashlib.sha256(repr((about, scaling, classes)).encode())
    for pool in source.images, source.images._replace(pixels=source.labels):
        for picture in pictures_of(pool):
            identity.update(picture.data)
    checkpoint = Path(f"{out}.checkpoint")
    history = fit(
        network,
        draw,
        _loss,
        source,
        optimizer=muon(learning_rate, steps),
        steps=steps,
        seed=seed,
        checkpoint=checkpoint,
        identity=identity.hexdigest(),
        progress=progress,
    )
    model = Model(architecture, weights_of(network), preprocessing_of(scaling, classes))
    model = calibrate(model, calibration_crops(source, scaling))
    validation = _dice_by_class(model, scaling, examples, held)
    if validation:
        scores = ", ".join(f"{name}: {dice:.3f}" for name, dice in validation.items())
        _log.info("Dice on the images held back, by class: %s", scores)
    model = replace(model, about=about | {"history": history, "validation_dice": validation})
    save_model(model, out)
    checkpoint.unlink()
    return model


def _hold_back(examples: Examples, share: float, seed: int) -> tuple[list[int], list[int]]:
    """Return the numbers of the images to fit and to hold back, but never all that show a class."""
    fitted, drawn = hold_back(range(len(examples.paths)), share, seed)
    seen = set().union(*map(examples.labels.places_in, fitted))
    held: list[int] = []
    for number in drawn:
        present = examples.labels.places_in(number)
        (held if present <= seen else fitted).append(number)
        seen |= present
    return fitted, held


def _network(
    parent: Model | None, known: Classes | None, channels: int, classes: Classes, seed: int
) -> tuple[dict[str, Any], Any]:
    """Return a new network or the parent's, with one output for each class, and its description."""
    count = len(classes.codes)
    if parent is None or known is None:
        architecture = {
            "name": "unet",
            "channels": channels,
            "classes": count,
            # The first scale carries four pixels' channels in, and their classes out.
            "widths": [16 if max(channels, count) <= 5 else 32, 32, 64, 64],
            "convs_down": [2, 2, 2, 1],
            "convs_up": [2, 2, 1],
            "windows_px": [256, 512, 1024],
        }
        network = new_network(architecture, seed)
        network.head.kernel[...] *= 0.1  # confident first guesses can silence a rare class for good
        return architecture, network
    weights = dict(parent.weights)
    if not count == len(known.codes) == 2:
        # A class that the parent does not know starts from nothing.
        places = [known.codes.index(c) if c in known.codes else -1 for c in classes.codes]
        for name in "head.kernel", "head.bias":
            weights[name] = weights[name][..., places] * (np.array(places) >= 0)
    architecture = parent.architecture | {"classes": count}
    return architecture, load_network(Model(architecture, weights))


def _loss(network: Any, batch: tuple[Array, Array, Array]) -> Array:
    """Return cross-entropy plus soft Dice. Both give a rare class more than its share."""
    images, inside, labels = batch
    logits = jax.vmap(partial(network, dtype=training_dtype()))(images, inside)
    total = jax.nn.logsumexp(logits, -1, keepdims=True)
    counted = inside[..., None].astype(jnp.float32)
    truth = jax.nn.one_hot(labels, logits.shape[-1]) * counted
    found = jnp.exp(logits - total) * counted
    area, found_area, overlap, entropy = (
        values.sum((0, 1, 2)) for values in (truth, found, found * truth, (total - logits) * truth)
    )
    weight = (area + _FEW_PX) ** -0.5
    dice = (2 * overlap + 1) / (area + found_area + 1)
    # The U-Net ends in sigmoids. Logits near log-probabilities keep those from rounding to 1.
    drift = (total**2 * counted).sum() / counted.sum()
    return (weight * entropy).sum() / (weight * area).sum() + 1 - dice.mean() + 1e-3 * drift


def _dice_by_class(
    model: Model, scaling: Scaling, examples: Examples, numbers: Sequence[int]
) -> dict[str, float]:
    """Return the Dice of each class that is labelled or found, over all pixels of these images."""
    if not numbers:
        return {}
    counts = dict.fromkeys(examples.labels.classes.names, metrics.Confusion())
    maps = Engine(model).map(scaling.apply(examples.image(n), "image") for n in numbers)
    for number, outputs in zip(numbers, maps, strict=True):
        found, truth = outputs.argmax(-1), examples.labels[number]
        for place, name in enumerate(counts):
            counts[name] += metrics.confusion(found == place, truth == place)
    return {name: round(c.dice, 4) for name, c in counts.items() if c.tp + c.fp + c.fn}
