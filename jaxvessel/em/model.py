"""An EM model: a merge policy, perhaps a pixel network, and what they expect of a volume."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxvessel.em.agglomerate import Policy
from jaxvessel.em.blocks import middle_section
from jaxvessel.em.volume import Volume
from jaxvessel.errors import UsageError
from jaxvessel.models import Model, load_model, save_model
from jaxvessel_kernels.em.graph import row_length
from jaxvessel_kernels.em.score import Forest, feature_count

FEATURES_VERSION = 1  # raise it with any change to the edge features
MOST_DEPTH = 64
_FOREST_ARRAYS = {"roots": "uint32", "splits": "uint32", "cuts": "float32", "values": "float32"}


@dataclass(frozen=True)
class EmModel:
    """Everything that `segment_volume` needs.

    Attributes:
        policy: How fragments are merged.
        axes: 2 to segment each section on its own, or 3.
        network: Predicts the probabilities from raw data. Without one, a volume brings its own.
        raw_type: "uint8", "uint16", "float" and so on: the raw data that it was trained on.
        raw_range: The raw values that are read as 0 and 255.
        about: How it was trained, and its held-out error at each threshold.
    """

    policy: Policy
    axes: int = 3
    network: Model | None = None
    raw_type: str = "uint8"
    raw_range: tuple[float, float] = (0, 255)
    about: dict[str, Any] = field(default_factory=dict)

    @property
    def needs(self) -> tuple[str, ...]:
        """The arrays that a volume must have."""
        if self.network is None:
            return self.policy.channels
        predicted = self.network.preprocessing["outputs"]
        return ("raw", *(c for c in self.policy.channels if c not in ("raw", *predicted)))

    def accept(self, volume: Volume) -> Volume:
        """The volume as this model reads it, or an `InputError` that says what is amiss."""
        volume.check(
            [*self.needs, *(role for role in ("fragments", "neurons") if role in volume)], self.axes
        )
        if "raw" in self.needs and raw_type(volume) != self.raw_type:
            raise volume.error(f"raw is {raw_type(volume)}, but the model knows {self.raw_type}")
        if "raw" in self.needs and self.raw_type != "uint8":
            low, high = self.raw_range
            sample = volume.read_stored("raw", middle_section(volume.shape))
            sample = sample[sample != 0]  # registered stacks are padded with zeros
            if np.count_nonzero((sample < low) | (sample > high)) > sample.size / 2:
                raise volume.error(
                    f"raw lies mostly outside the model's range, {low:g} to {high:g}"
                )
        return replace(volume, raw_range=self.raw_range)

    def with_policy(self, **changes: Any) -> "EmModel":
        """The model with another `threshold`, `order`, `context` or `inclusions`."""
        policy = replace(self.policy, **changes)
        if policy.forest and policy.context != self.policy.context:
            raise UsageError(
                "a forest is trained with or without context; train again to change it"
            )
        return replace(self, policy=policy)

    def without_network(self) -> "EmModel":
        """The model for volumes that bring their own probabilities."""
        return replace(self, network=None)

    def for_sources(self, sources: Mapping[str, str]) -> "EmModel":
        """The model without its network if the user has named a source for `boundary`."""
        return self if sources.get("boundary", "none") == "none" else self.without_network()

    def to_file(self) -> Model:
        policy, forest = self.policy, self.policy.forest
        network = self.network or Model({"name": "em-policy"}, {})
        trees = {f"forest.{n}": getattr(forest, n) for n in _FOREST_ARRAYS} if forest else {}
        record = {
            "features_version": FEATURES_VERSION,
            "axes": self.axes,
            "raw_type": self.raw_type,
            "raw_range": list(self.raw_range),
            "order": policy.order,
            "context": policy.context,
            "inclusions": policy.inclusions,
            "features": list(policy.features),
            "depth": forest.depth if forest else None,
        }
        return Model(
            network.architecture,
            network.weights | trees,
            network.preprocessing | {"em": record},
            policy.threshold,
            self.about | {"target": "neurons", "network": network.about},
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(self.to_file(), path)


def raw_type(volume: Volume) -> str:
    dtype = np.dtype(volume.arrays["raw"].dtype)
    return "float" if dtype.kind == "f" else dtype.name


def load_em_model(model: str | os.PathLike[str] | EmModel, axes: int | None = None) -> EmModel:
    """Read a model file, a shipped model, or "mean" for the policy that needs no training.

    Args:
        axes: 2 or 3. "mean" does either, by default 3; a trained model must agree.
    """
    if model == "mean":
        return EmModel(Policy(inclusions=axes != 2), axes or 3)
    loaded = model if isinstance(model, EmModel) else _from_file(load_model(model), str(model))
    if axes not in (None, loaded.axes):
        raise UsageError(f"the model was trained in {loaded.axes}D and cannot run in {axes}D")
    return loaded


def _from_file(file: Model, name: str) -> EmModel:
    if "em" not in file.preprocessing:
        raise UsageError(f"{name}: not an EM model; make one with `jaxvessel em train`")
    try:
        preprocessing, about = dict(file.preprocessing), dict(file.about)
        record, network_about = preprocessing.pop("em"), about.pop("network")
        if record["features_version"] != FEATURES_VERSION:
            raise ValueError("it comes from another version of jaxvessel")
        features, (low, high) = tuple(record["features"]), record["raw_range"]
        if record["axes"] not in (2, 3) or features[0] != "boundary" or not low < high:
            raise ValueError("its settings are damaged")
        forest = None if record["depth"] is None else _forest(file, record["depth"], len(features))
        flags = bool(record["context"]), bool(record["inclusions"])
        policy = Policy(file.threshold, record["order"], *flags, forest, features)
        weights = {k: v for k, v in file.weights.items() if not k.startswith("forest.")}
        network = Model(file.architecture, weights, preprocessing, about=network_about)
        return EmModel(
            policy,
            record["axes"],
            network if weights else None,
            record["raw_type"],
            (low, high),
            about,
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"{name}: cannot be used as an EM model ({error})") from error


def _forest(file: Model, depth: int, channels: int) -> Forest:
    """The stored trees, checked in full, because the compiled code checks no bounds."""
    arrays = [file.weights[f"forest.{name}"] for name in _FOREST_ARRAYS]
    roots, splits, cuts, values = arrays
    count = len(cuts)
    features = feature_count(row_length(channels, brief=False))
    if not (
        [array.dtype.name for array in arrays] == list(_FOREST_ARRAYS.values())
        and [array.shape for array in arrays] == [(len(roots),), (count, 3), (count,), (count,)]
        and max(roots.max(), splits[:, 1:].max()) < count
        and splits[:, 0].max() < features
        and np.all((values >= 0) & (values <= 1))
        and 0 <= depth <= MOST_DEPTH
    ):
        raise ValueError("its forest is damaged")
    return Forest(roots, splits, cuts, values, int(depth))
