"""Trains a U-Net on labelled photographs, from nothing or from another model."""

import hashlib
import logging
import os
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from jaxvessel import metrics
from jaxvessel.engine import runtime
from jaxvessel.errors import UsageError
from jaxvessel.files import local_path
from jaxvessel.fundus.calibration import PHOTOGRAPHS, calibrate_on_photographs
from jaxvessel.fundus.examples import INSIDE, LABELS, RGB, SCORED
from jaxvessel.fundus.liskowski.protocols import train_recipe
from jaxvessel.fundus.models import load_fundus_model, target_of
from jaxvessel.fundus.pools import scoring_pool, training_pool
from jaxvessel.fundus.provenance import TrainingSet
from jaxvessel.fundus.recipes import FINE_TUNING, RECIPES, ROBUST, Recipe
from jaxvessel.fundus.training_rows import check_retinas, choose_rows, choose_teacher
from jaxvessel.models import Model, save_model
from jaxvessel.models.networks import load_network, new_network, weights_of
from jaxvessel.training import fit, muon, training_dtype
from jaxvessel.training.camera import change_if, degrade, impair
from jaxvessel.training.crops import Pool, draw_crop, draw_pictures, release_pages

_VALIDATION_CROPS = 256
_log = logging.getLogger(__name__)


def train_fundus(
    index: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    recipe: str | Recipe | None = None,
    start_from: str | os.PathLike[str] | Model | None = None,
    datasets: list[str] | None = None,
    validation_share: float = 0.1,
    seed: int = 0,
    progress: bool = True,
    **changes: Any,
) -> Model:
    """Train a fundus model on labelled photographs, and write the model file `out`.

    An interrupted run resumes from `OUT.checkpoint` when it is started again.

    Args:
        index: A table of photographs and their labels, of which the `train` rows are used.
            With `labels`, a folder of photographs.
        out: The model file to write.
        labels: A folder of label pictures that are named after the photographs.
        recipe: A name in `RECIPES`, or a `Recipe`. By default "default". Names that begin
            with "liskowski" train a patch network; see `fundus.liskowski.variants`. With
            `start_from` it can only be "robust", for hazy, small and compressed photographs.
        start_from: A model to fine-tune, with its own recipe made short and gentle.
        datasets: Use only these values of the index's `dataset` column.
        validation_share: The share of each dataset's rows that is held back to score the run and
            choose the threshold. With 0, the threshold is chosen on the rows that were trained on.
        seed: Seeds the weights, the crops and the rows held back.
        progress: Show a progress bar, if there is a terminal.
        **changes: Fields of the recipe to change, such as `steps`.
    """
    out = local_path(out)
    runtime.prepare()
    if isinstance(recipe, str) and recipe.startswith("liskowski") and start_from is None:
        fitted, held, *_ = choose_rows(index, labels, "vessels", datasets, validation_share, seed)
        return train_recipe(recipe, fitted, held, out, seed=seed, progress=progress, **changes)
    parent = None if start_from is None else load_fundus_model(start_from)
    kind_is_stated = recipe is not None or parent is not None
    teacher_is_named = "teacher" in changes or isinstance(recipe, Recipe)
    recipe = replace(_choose_recipe(recipe, parent), **changes)
    rows = choose_rows(index, labels, recipe.target, datasets, validation_share, seed)
    network = load_network(parent) if parent else new_network(recipe.architecture, seed)
    _check_recipe(recipe, network.layout.step_px)
    if not kind_is_stated:
        check_retinas(rows.fitted)
    teacher = choose_teacher(recipe.teacher, recipe.target, rows, named=teacher_is_named)
    fitted, held, unlabelled = (
        [row for row in part if recipe.shares.get(row.dataset, 1)]
        for part in (rows.fitted, rows.held, rows.unlabelled if teacher else [])
    )
    if not fitted:
        raise UsageError(f"{index}: the recipe gives every labelled dataset a share of 0")
    if parent and (kept := TrainingSet.of_model(parent).shared_datasets(rows.left_out)):
        _log.warning("The model that is fine-tuned has learnt from %s.", ", ".join(sorted(kept)))
    _log.info("Training on %d labelled photographs, validating on %d", len(fitted), len(held))
    out.parent.mkdir(parents=True, exist_ok=True)
    validation_pool = scoring_pool(held or fitted, recipe, out.parent)
    pool, unlabelled, digest = training_pool(fitted, unlabelled, recipe, teacher, out.parent)

    def loss(network: Any, batch: Any) -> Array:
        image, inside, labels, weight = batch
        return _loss(_logits(network, image, inside), labels, weight, recipe.target)

    unchanged = replace(recipe, degradation=0, impaired_share=0, exact_share=1)

    @nnx.jit
    def validation_batch(network: Any, pool: Pool, key: Array) -> tuple[Array, Array, Array]:
        image, inside, labels, weight = _batch(pool, key, unchanged)
        scored = jnp.broadcast_to(weight > weight.max() / 2, labels.shape)
        return jax.nn.sigmoid(_logits(network, image, inside)), labels > 0.5, scored

    def validate(network: Any) -> dict[str, float]:
        crops = min(_VALIDATION_CROPS, 16 * len(held or fitted))
        keys = jax.random.split(jax.random.key(0), -(crops // -recipe.batch_size))
        on_device = jax.device_put(validation_pool)
        batches = (jax.device_get(validation_batch(network, on_device, key)) for key in keys)
        ranking = metrics.pool(metrics.ranking(*arrays) for arrays in batches)
        release_pages(validation_pool)
        threshold = float(np.clip(np.nan_to_num(ranking.best_threshold("dice"), nan=0.5), 0.2, 0.8))
        return {"auc": ranking.roc_auc, "dice": ranking.at(threshold).dice, "threshold": threshold}

    ancestors = TrainingSet.of_models(model for model in (parent, teacher) if model)
    training_set = ancestors | TrainingSet.of_rows(fitted + held + unlabelled)
    about = {
        "target": recipe.target,
        "recipe": asdict(replace(recipe, teacher=teacher.checksum if teacher else None)),
        "seed": seed,
        "started_from": parent.checksum if parent else None,
        "trained_on": dict(Counter(row.dataset for row in fitted)),
        "unlabelled": dict(Counter(row.dataset for row in unlabelled)),
        "validated_on": dict(Counter(row.dataset for row in held)),
        "training_set": training_set.to_json(),
    }
    checkpoint = Path(f"{os.fspath(out)}.checkpoint")
    history = fit(
        network,
        partial(_batch, recipe=recipe),
        loss,
        pool,
        optimizer=muon(recipe.learning_rate, recipe.steps, recipe.weight_decay),
        steps=recipe.steps,
        seed=seed,
        checkpoint=checkpoint,
        identity=hashlib.sha256(repr(about).encode()).hexdigest() + digest,
        validate=validate,
        progress=progress,
        in_parts=True,
    )
    weights = weights_of(network)
    if parent and (share := recipe.parent_share):
        weights = {name: w + share * (parent.weights[name] - w) for name, w in weights.items()}
        history.append(history[-1] | validate(load_network(replace(parent, weights=weights))))
    model = Model(
        recipe.architecture,
        weights,
        {"diameter_px": list(recipe.diameter_px)},
        round(history[-1]["threshold"], 3),
        about | {"history": history},
    )
    model = calibrate_on_photographs(model, list(draw_pictures(pool, PHOTOGRAPHS)))
    save_model(model, out)
    checkpoint.unlink()
    return model


def _choose_recipe(recipe: str | Recipe | None, parent: Model | None) -> Recipe:
    if parent is None:
        if recipe == "robust":
            raise UsageError("the recipe 'robust' fine-tunes a model, so name one with --from")
        if isinstance(recipe, str) and recipe not in RECIPES:
            known = ", ".join([*RECIPES, "liskowski", "choroid", "generic"])
            raise UsageError(f"there is no recipe {recipe!r}; choose from {known}")
        return recipe if isinstance(recipe, Recipe) else RECIPES[recipe or "default"]
    if recipe not in (None, "robust"):
        raise UsageError("a model that is fine-tuned brings its own recipe; give only one of them")
    if parent.architecture.get("name") != "unet":
        raise UsageError("only a fundus U-Net can be fine-tuned: default, accurate, av or disc")
    if recipe and target_of(parent) not in ROBUST:
        raise UsageError(f"the recipe 'robust' is not for a model of {target_of(parent)!r}")
    own = parent.about["recipe"] | {"architecture": parent.architecture}
    # A share of 0 was a choice about the parent's data, and must not hide any of the user's.
    own["shares"] = {dataset: share for dataset, share in own["shares"].items() if share}
    return Recipe(**own | FINE_TUNING | (ROBUST[target_of(parent)] if recipe else {}))


def _check_recipe(recipe: Recipe, step_px: int) -> None:
    if min(recipe.steps, recipe.batch_size, recipe.learning_rate) <= 0:
        raise UsageError("steps, batch size and learning rate must be above zero")
    shares = (
        recipe.impaired_share,
        recipe.parent_share,
        recipe.exact_share,
        *recipe.teacher_shares.values(),
    )
    if not all(0 <= share <= 1 for share in shares):
        raise UsageError(
            "impaired_share, parent_share, exact_share and teacher_shares must be from 0 to 1"
        )
    if recipe.crop_px < 32 or recipe.crop_px % step_px:
        raise UsageError(f"crops must be at least 32 pixels wide, and a multiple of {step_px}")


def _batch(pool: Pool, key: Array, recipe: Recipe) -> tuple[Array, Array, Array, Array]:
    """Draw images (n, s, s, 3), fields (n, s, s), labels (n, s, s, classes) and loss weights.

    The weights (n, s, s, 1) have a mean of 1.
    """

    def example(key: Array) -> tuple[Array, Array, Array, Array]:
        where, rim, camera, fault, chance = jax.random.split(key, 5)
        crop = draw_crop(
            pool, where, side_px=recipe.crop_px, zoom=recipe.zoom, exact_share=recipe.exact_share
        )
        # A supplied mask may lie a little inside or outside of the one that would be found.
        inside = crop[..., INSIDE] > jax.random.uniform(rim, minval=1, maxval=254)
        weight = crop[..., SCORED] / 255 * inside
        image, lots = crop[..., RGB], jax.random.uniform(chance, (2,))
        if recipe.degradation:
            change = partial(degrade, key=camera, strength=max(1, recipe.degradation))
            image = change_if(lots[0] < recipe.degradation, change, image)
        if recipe.impaired_share:
            image = change_if(lots[1] < recipe.impaired_share, partial(impair, key=fault), image)
        return image, inside, crop[..., LABELS] / 255, weight[..., None]

    keys = jax.random.split(key, recipe.batch_size)
    # One by one, a CPU skips each change that a crop does not get.
    at_once = None if jax.default_backend() == "cpu" else recipe.batch_size
    image, inside, labels, weight = jax.lax.map(example, keys, batch_size=at_once)
    return image, inside, labels, weight / (weight.mean() + 1e-6)


def _logits(network: Any, image: Array, inside: Array) -> Array:
    levels = jnp.round(image).astype(jnp.uint8)  # as in use, and the contrast has a kernel for them
    return jax.vmap(partial(network, dtype=training_dtype()))(levels, inside)


def _loss(logits: Array, labels: Array, weight: Array, target: str) -> Array:
    errors = optax.sigmoid_binary_cross_entropy(logits, labels)
    if target == "av":
        # Telling the two apart is the hard part, and background would drown it.
        lead = labels[..., :1] - labels[..., 1:]
        gap = logits[..., :1] - logits[..., 1:]
        errors += abs(lead) * optax.sigmoid_binary_cross_entropy(gap, (lead > 0).astype(gap.dtype))
    return (errors * weight).mean()
