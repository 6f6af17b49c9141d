"""Trains a whole EM model: the pixel network if one is needed, then the merge policy."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxvessel.em.agglomerate import Policy
from jaxvessel.em.blocks import folds, regions, tile, whole
from jaxvessel.em.learn import EPOCHS, choose_policy, fit_policy, labelled_graphs
from jaxvessel.em.model import EmModel, load_em_model, raw_type
from jaxvessel.em.stages import Work, add_fragments, add_probabilities
from jaxvessel.em.volume import Volume, VolumeLike, as_volumes
from jaxvessel.errors import UsageError
from jaxvessel.models import Model

POLICY_FOLDS = 3
_LEAST_SIDE_PX = 12
_log = logging.getLogger(__name__)

Volumes = VolumeLike | Sequence[VolumeLike]


def train_model(
    volumes: Volumes,
    *,
    axes: int = 3,
    epochs: int = EPOCHS,
    order: str | None = None,
    context: bool | None = None,
    inclusions: bool | None = None,
    threshold: float | None = None,
    seed: int = 0,
    network_from: str | os.PathLike[str] | EmModel | None = None,
    pixel_volumes: Volumes = (),
    checkpoints: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    isotropic: bool = False,
    crops: tuple[int, int] | None = None,
    shape: dict[str, Any] | None = None,
) -> EmModel:
    """Train on volumes that have `neurons`.

    If they bring `boundary`, only the policy is trained, on that and on `raw` and `mito` where
    all have them. Otherwise a network is trained on `raw` first. Volumes without `fragments`
    get watershed ones.

    Args:
        axes: 2 to treat each section on its own.
        epochs: 0 for the mean-boundary policy, 1 for flat training, more for GALA.
        order: One of `jaxvessel.em.agglomerate.ORDERS`. By default delayed or standard,
            whichever does better on held-out data.
        context: Absorb mitochondria in a phase of their own. By default, if that does better on
            held-out data.
        inclusions: Merge what lies wholly inside one segment. By default only in 3D, since one
            profile in a section may well surround another.
        threshold: By default the best on held-out data. If it is given nothing is held out, and
            the defaults are delayed and no context.
        network_from: An EM model whose network is used. It should not have seen these volumes.
        pixel_volumes: Train the network on these alone, and keep `volumes` for the policy.
        checkpoints: A folder in which the networks' training is saved, and from which it resumes.
        steps, isotropic, crops, shape: For the networks; see `jaxvessel.em.network.Recipe`.
    """
    given, for_pixels = as_volumes(volumes), as_volumes(pixel_volumes)
    if not given or axes not in (2, 3) or epochs < 0 or not 0 <= seed < 2**32:
        raise UsageError("training needs a volume, 2 or 3 axes, and epochs and a seed from 0 up")
    if network_from and for_pixels:
        raise UsageError("give a network, or volumes to train one on, but not both")
    inclusions = axes == 3 if inclusions is None else inclusions
    policy = Policy(0.5 if threshold is None else threshold, order or "delayed", False, inclusions)
    learns_pixels = not network_from and bool(for_pixels or not any("boundary" in v for v in given))
    recipe: dict[str, Any] = {"isotropic": isotropic, "crops": crops, "shape": shape}
    recipe |= {} if steps is None else {"steps": steps}
    if any(recipe.values()) and not learns_pixels:
        raise UsageError(
            "options for training a network were given, but none is trained beside --network or "
            "a given boundary; pass --boundary none to train one"
        )

    model = EmModel(policy, axes)
    if network_from:
        model = replace(load_em_model(network_from, axes), policy=policy)
        if model.network is None:
            raise UsageError("that model has no network")
        has_mito = "mito" in model.network.preprocessing["outputs"]
    elif learns_pixels:
        has_mito = any("mitochondria" in volume for volume in for_pixels or given)
    else:
        has_mito = all("mito" in volume for volume in given)
    predicts = learns_pixels or bool(network_from)
    has_raw = predicts or (epochs > 0 and all("raw" in volume for volume in given))
    if context and not has_mito:
        raise UsageError("context needs `mito` probabilities, or `mitochondria` to learn them from")
    channels = ("boundary", *["raw"] * has_raw, *["mito"] * has_mito)

    for volume in given + for_pixels:
        _check(volume, ("raw",) if predicts else channels, axes)
    if has_raw:
        if not network_from:
            model = replace(model, **_raw_levels(given + for_pixels))
        for volume in given + for_pixels:
            if raw_type(volume) != model.raw_type:
                raise volume.error(f"raw is {raw_type(volume)}, and elsewhere {model.raw_type}")
        given = [replace(volume, raw_range=model.raw_range) for volume in given]
        for_pixels = [replace(volume, raw_range=model.raw_range) for volume in for_pixels]

    held_out: list[Model] = []
    if learns_pixels:
        recipe |= {"axes": axes, "seed": seed}
        network, *held_out = _fit_networks(for_pixels or given, recipe, not for_pixels, checkpoints)
        model = replace(model, network=network)
    if model.network:
        given = [held_out_probabilities(volume, held_out or [model.network]) for volume in given]
    candidates = [
        replace(policy, order=one_order, context=one_context)
        for one_context in ([False, True] if context is None and has_mito else [bool(context)])
        for one_order in ([order] if order else ["delayed", "standard"])
    ]
    return train_policy(
        model, given, channels, candidates, choose=threshold is None, epochs=epochs, seed=seed
    )


def held_out_probabilities(volume: Volume, networks: Sequence[Model]) -> Volume:
    """The volume with the probabilities of each of its parts from the network that left it out.

    A network is too sure of the data that it was fit on, and a policy would learn to trust it.
    """
    parts = folds(volume.shape, networks[0].architecture["axes"], len(networks))
    return add_probabilities(volume, list(zip(networks, parts, strict=True)), Work())


def train_policy(
    model: EmModel,
    volumes: Sequence[Volume],
    channels: Sequence[str],
    candidates: Sequence[Policy],
    *,
    choose: bool = True,
    epochs: int = EPOCHS,
    seed: int = 0,
) -> EmModel:
    """The model with its policy trained on volumes that already have the channels.

    Args:
        candidates: Policies, without forests, to choose from.
        choose: Pick one and its threshold by cross-validation. Otherwise take the first as it is.
    """
    work, axes = Work(), model.axes
    volumes = [
        v if "fragments" in v else add_fragments(v, axes, work, with_mito="mito" in channels)
        for v in volumes
    ]
    policy = candidates[0]
    about: dict[str, Any] = {"volumes": sorted({Path(v.name).name for v in volumes})}
    if choose:
        parts = [(v, folds(v.shape, axes, POLICY_FOLDS)) for v in volumes]
        by_fold = [
            [case for v, boxes in parts for case in labelled_graphs(v, boxes[k], channels, work)]
            for k in range(POLICY_FOLDS)
        ]
        policy, about["held_out"] = choose_policy(by_fold, candidates, epochs=epochs, seed=seed)
    cases = [c for v in volumes for c in labelled_graphs(v, regions(v.shape, axes), channels, work)]
    policy = fit_policy(cases, policy, epochs=epochs, seed=seed)
    return replace(model, policy=policy, about=about | {"epochs": epochs, "seed": seed})


def _fit_networks(
    volumes: list[Volume],
    recipe: dict[str, Any],
    cross_fit: bool,
    checkpoints: str | os.PathLike[str] | None,
) -> list[Model]:
    """The network that sees everything and then, to cross-fit, one that leaves out each part."""
    from jaxvessel.em.network import NETWORK_FOLDS, Recipe, fit_network

    networks = []
    turns = [None, *range(NETWORK_FOLDS * cross_fit)]
    for number, leave_out in enumerate(turns, 1):
        _log.info("Training network %d of %d", number, len(turns))
        checkpoint = Path(checkpoints, f"network-{number}.safetensors") if checkpoints else None
        networks.append(
            fit_network(volumes, Recipe(**recipe), leave_out=leave_out, checkpoint=checkpoint)
        )
    return networks


def _check(volume: Volume, needs: Sequence[str], axes: int) -> None:
    optional = [role for role in ("fragments", "mitochondria") if role in volume]
    volume.check([*needs, "neurons", *optional], axes)
    if max(volume.shape[-axes:]) < _LEAST_SIDE_PX:
        raise volume.error(f"is too small to train on, with shape {volume.stored_shape}")
    for role in ("neurons", "fragments"):
        if role in volume:
            low, high = _extremes(volume, role)
            if low == high:
                raise volume.error(f"{role} holds only the label {low}, so it teaches nothing")


def _raw_levels(volumes: Sequence[Volume]) -> dict[str, Any]:
    """Raw data of more than 8 bits seldom fills its type, so its range is measured."""
    kind = raw_type(volumes[0])
    if kind == "uint8":
        return {"raw_type": kind}
    lows, highs = zip(*(_extremes(volume, "raw") for volume in volumes), strict=True)
    if min(lows) == max(highs):
        raise volumes[0].error("raw has the same value everywhere")
    return {"raw_type": kind, "raw_range": (float(min(lows)), float(max(highs)))}


def _extremes(volume: Volume, role: str) -> tuple[Any, Any]:
    blocks = (volume.read_stored(role, box) for box in tile(whole(volume.shape)))
    lows, highs = zip(*((block.min(), block.max()) for block in blocks), strict=True)
    return min(lows), max(highs)
