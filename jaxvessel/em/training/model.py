"""Trains a whole EM model: the pixel network if one is needed, then the merge policy."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from jaxvessel.em.agglomerate import Policy
from jaxvessel.em.given_fragments import check_truth
from jaxvessel.em.model import EmModel, load_em_model, raw_type
from jaxvessel.em.polarity import check_mito, check_raw, membrane_shade
from jaxvessel.em.regions import blocks_of, folds, regions
from jaxvessel.em.stages import add_fragments, add_probabilities, settle_inputs
from jaxvessel.em.training.policy import (
    EPOCHS,
    LabelledGraph,
    choose_policy,
    fit_policy,
    labelled_graphs,
)
from jaxvessel.em.volume import Volume, VolumeLike, as_volumes
from jaxvessel.em.work import Work
from jaxvessel.engine.blocks import whole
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

    If they bring `affinities` or `boundary`, only the policy is trained, on that and on `raw` and
    `mito` where all have them. Otherwise a network is trained on `raw` first. Volumes without
    `fragments` get watershed ones.

    Args:
        axes: 2 to treat each section on its own.
        epochs: 0 for the mean-boundary policy, 1 for flat training, more for GALA.
        order: One of `jaxvessel.em.agglomerate.ORDERS`. By default standard.
        context: Absorb mitochondria in a phase of their own. By default, if that does better on
            held-out data.
        inclusions: Merge what lies wholly inside one segment. By default only in 3D, since one
            profile in a section may well surround another.
        threshold: By default the best on held-out data. If it is given nothing is held out, and
            the default is no context.
        network_from: An EM model whose network is used. It should not have seen these volumes.
        pixel_volumes: Train the network on these alone, and keep `volumes` for the policy.
        checkpoints: A folder in which the networks' training is saved, and from which it resumes.
        steps, isotropic, crops, shape: For the networks; see `Recipe` in network.py.

    Example:
        >>> from jaxvessel.em import open_volume, segment_volume
        >>> with open_volume("volumes/cells.h5") as volume:
        ...     model = train_model(volume, epochs=1, threshold=0.5)
        ...     segment_volume(volume, model).scores.vi
        0.0
    """
    given, for_pixels = as_volumes(volumes), as_volumes(pixel_volumes)
    if not given or axes not in (2, 3) or epochs < 0 or not 0 <= seed < 2**32:
        raise UsageError("training needs a volume, 2 or 3 axes, and epochs and a seed from 0 up")
    if network_from and for_pixels:
        raise UsageError("give a network, or volumes to train one on, but not both")
    inclusions = axes == 3 if inclusions is None else inclusions
    policy = Policy(0.5 if threshold is None else threshold, order or "standard", False, inclusions)
    has_maps = any("boundary" in volume or "affinities" in volume for volume in given)
    learns_pixels = not network_from and bool(for_pixels or not has_maps)
    recipe: dict[str, Any] = {"isotropic": isotropic, "crops": crops, "shape": shape}
    recipe |= {} if steps is None else {"steps": steps}
    if any(recipe.values()) and not learns_pixels:
        raise UsageError(
            "options for training a network were given, but none is trained beside --network or "
            "given maps; pass --boundary none or --affinities none to train one"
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
    affinities = not predicts and all("affinities" in volume for volume in given)
    if not predicts and not affinities and any("boundary" not in volume for volume in given):
        affinities = any("affinities" in volume for volume in given)  # to name what is missing
    voxel_size = next(filter(None, (volume.voxel_size for volume in given)), model.voxel_size)
    model = replace(model, affinities=affinities, voxel_size=voxel_size)

    needs = ("raw",) if predicts else ("affinities" if affinities else "boundary", *channels[1:])
    for volume in given + for_pixels:
        _check(volume, needs, axes)
    given = [replace(volume, voxel_size=volume.voxel_size or voxel_size) for volume in given]
    given = [volume if affinities else volume.having(affinities=None) for volume in given]
    if has_raw:
        if not network_from:
            model = replace(model, **_raw_levels(given + for_pixels))
        for volume in given + for_pixels:
            if raw_type(volume) != model.raw_type:
                raise volume.error(f"raw is {raw_type(volume)}, and elsewhere {model.raw_type}")
        given = [v.with_raw_range(model.raw_range, for_network=predicts) for v in given]
        for_pixels = [v.with_raw_range(model.raw_range, for_network=predicts) for v in for_pixels]
        if not network_from:
            model = replace(model, membranes=membrane_shade((for_pixels or given)[0]))
        for volume in given + for_pixels:
            check_raw(volume, model.membranes, invertible=False)

    held_out: list[Model] = []
    if learns_pixels:
        recipe |= {"axes": axes, "seed": seed}
        network, *held_out = _fit_networks(for_pixels or given, recipe, not for_pixels, checkpoints)
        model = replace(model, network=network)
    if model.network:
        given = [held_out_probabilities(volume, held_out or [model.network]) for volume in given]
    policy = replace(policy, features=channels if epochs else ("boundary",))
    contexts = [False, True] if context is None and has_mito else [bool(context)]
    candidates = [replace(policy, context=one) for one in contexts]
    return train_policy(
        model, given, candidates, choose=threshold is None, epochs=epochs, seed=seed
    )


def held_out_probabilities(volume: Volume, networks: Sequence[Model]) -> Volume:
    """Return the volume with each part's probabilities from the network that left it out.

    A network is too sure of the data that it was fit on, and a policy would learn to trust it.
    """
    parts = folds(volume.shape, networks[0].architecture["axes"], len(networks))
    return add_probabilities(volume, list(zip(networks, parts, strict=True)), Work())


def train_policy(
    model: EmModel,
    volumes: Sequence[Volume],
    candidates: Sequence[Policy],
    *,
    choose: bool = True,
    epochs: int = EPOCHS,
    seed: int = 0,
) -> EmModel:
    """Return the model with its policy trained on volumes that already have the channels.

    Args:
        candidates: Policies, without classifiers, to choose from.
        choose: Pick one and its threshold by cross-validation. Otherwise take the first as it is.
    """
    work, axes = Work(), model.axes
    volumes = [settle_inputs(volume, axes) for volume in volumes]

    @cache
    def with_fragments(with_mito: bool) -> list[Volume]:
        return [
            v if "fragments" in v else add_fragments(v, axes, work, with_mito=with_mito)
            for v in volumes
        ]

    def cases(policy: Policy, fold: int | None = None) -> list[LabelledGraph]:
        """Build the graphs that segmenting with this policy would, whole or of one fold."""
        found = []
        for v in with_fragments("mito" in policy.channels):
            parts = (
                regions(v.shape, axes) if fold is None else folds(v.shape, axes, POLICY_FOLDS)[fold]
            )
            found += labelled_graphs(v, parts, policy, work, brief=epochs == 0)
        return found

    policy = candidates[0]
    about: dict[str, Any] = {"volume_count": len(volumes), "epochs": epochs, "seed": seed}
    if choose:
        by_fold = {one: [cases(one, fold) for fold in range(POLICY_FOLDS)] for one in candidates}
        policy, about["held_out"] = choose_policy(by_fold, epochs=epochs, seed=seed)
    policy = fit_policy(cases(policy), policy, epochs=epochs, seed=seed)
    return replace(model, policy=policy, about=about)


def _fit_networks(
    volumes: list[Volume],
    recipe: dict[str, Any],
    cross_fit: bool,
    checkpoints: str | os.PathLike[str] | None,
) -> list[Model]:
    """Train the network that sees everything and then, to cross-fit, one without each part."""
    from jaxvessel.em.training.network import NETWORK_FOLDS, Recipe, fit_network

    networks = []
    parts_left_out = [None, *range(NETWORK_FOLDS * cross_fit)]
    for number, leave_out in enumerate(parts_left_out, 1):
        _log.info("Training network %d of %d", number, len(parts_left_out))
        checkpoint = Path(checkpoints, f"network-{number}.safetensors") if checkpoints else None
        networks.append(
            fit_network(volumes, Recipe(**recipe), leave_out=leave_out, checkpoint=checkpoint)
        )
    return networks


def _check(volume: Volume, needs: Sequence[str], axes: int) -> None:
    volume.require([*needs, "neurons"], axes)
    volume.check_values([*needs, "neurons", "fragments", "mitochondria"])
    check_truth(volume, axes)
    if "mito" in needs:
        check_mito(volume)
    if max(volume.shape[-axes:]) < _LEAST_SIDE_PX:
        raise volume.error(f"is too small to train on, with shape {volume.stored_shape}")
    for role in ("neurons", "fragments"):
        if role in volume:
            low, high = _extremes(volume, role)
            if low == high:
                raise volume.error(f"{role} holds only the label {low}, so it teaches nothing")


def _raw_levels(volumes: Sequence[Volume]) -> dict[str, Any]:
    """Measure the range of raw data of more than 8 bits, which seldom fills its type."""
    kind = raw_type(volumes[0])
    if kind == "uint8":
        return {"raw_type": kind}
    lows, highs = zip(*(_extremes(volume, "raw") for volume in volumes), strict=True)
    if min(lows) == max(highs):
        raise volumes[0].error("raw has the same value everywhere")
    return {"raw_type": kind, "raw_range": (float(min(lows)), float(max(highs)))}


def _extremes(volume: Volume, role: str) -> tuple[Any, Any]:
    blocks = (volume.read_stored(role, box) for box in blocks_of(whole(volume.shape)))
    lows, highs = zip(*((block.min(), block.max()) for block in blocks), strict=True)
    return min(lows), max(highs)
