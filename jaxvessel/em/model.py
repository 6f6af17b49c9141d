"""An EM model: a merge policy, perhaps a pixel network, and what they expect of a volume."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxvessel.em.agglomerate import FOREST_ALONE, Policy
from jaxvessel.em.regions import middle_section
from jaxvessel.em.volume import Volume
from jaxvessel.em.voxel_size import VoxelSize, checked_voxel_size
from jaxvessel.errors import UsageError
from jaxvessel.models import Model, load_model, save_model
from jaxvessel_kernels.em.classifier import Classifier
from jaxvessel_kernels.em.features import feature_count
from jaxvessel_kernels.em.graph import row_length

FEATURES_VERSION = 2  # version 1 has a forest alone, which reads the first of today's features
MOST_DEPTH = 64
# The arrays of a `Classifier`, in order: their names in the file, and their types.
_ARRAYS = {
    "forest.roots": "uint32",
    "forest.splits": "uint32",
    "forest.cuts": "float32",
    "forest.values": "float32",
    "perceptron.hidden": "float32",
    "perceptron.output": "float32",
    "perceptron.shares": "float32",
}


@dataclass(frozen=True)
class EmModel:
    """Holds a merge policy, perhaps a pixel network, and what they expect of a volume.

    Attributes:
        policy: How fragments are merged.
        axes: 2 to segment each section on its own, or 3.
        network: Predicts the probabilities from raw data. Without one, a volume brings its own.
        raw_type: "uint8", "uint16", "float" and so on: the raw data that it was trained on.
        raw_range: The raw values that are read as 0 and 255.
        about: How it was trained, and its held-out error at each threshold.
        affinities: Whether the policy reads affinities or a boundary map. None takes affinities
            where a volume has them.
        voxel_size: That of the training data, which volumes without their own are taken to have.
        membranes: "dark" or "bright", if they were clearly so in the raw training data.

    Example:
        >>> EmModel(Policy(threshold=0.4, context=True)).needs
        ('boundary', 'mito')
    """

    policy: Policy
    axes: int = 3
    network: Model | None = None
    raw_type: str = "uint8"
    raw_range: tuple[float, float] = (0, 255)
    about: dict[str, Any] = field(default_factory=dict)
    affinities: bool | None = None
    voxel_size: VoxelSize | None = None
    membranes: str | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        """The arrays that a volume must have."""
        if self.network is None:
            return ("affinities" if self.affinities else "boundary", *self.policy.channels[1:])
        predicted = self.network.preprocessing["outputs"]
        return ("raw", *(c for c in self.policy.channels if c not in ("raw", *predicted)))

    def accept(self, volume: Volume) -> Volume:
        """Return the volume as this model reads it, or raise an `InputError` that says why not."""
        either = self.affinities is None and self.network is None
        volume.require(self.needs[either and "affinities" in volume :], self.axes)
        if not (either or self.affinities):
            volume = volume.having(affinities=None)
        if "affinities" in volume:
            volume = volume.having(boundary=None)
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
        volume = volume.with_raw_range(self.raw_range, for_network=self.network is not None)
        return replace(volume, voxel_size=volume.voxel_size or self.voxel_size)

    def with_policy(self, **changes: Any) -> "EmModel":
        """Return the model with another `threshold`, `order`, `context` or `inclusions`."""
        policy = replace(self.policy, **changes)
        if policy.classifier and policy.context != self.policy.context:
            raise UsageError(
                "a classifier is trained with or without context; train again to change it"
            )
        return replace(self, policy=policy)

    def without_network(self) -> "EmModel":
        """Return the model for volumes that bring their own probabilities."""
        return replace(self, network=None)

    def for_sources(self, sources: Mapping[str, str]) -> "EmModel":
        """Return the model without its network if the user has named a source for its output."""
        named = any(sources.get(role, "none") != "none" for role in ("boundary", "affinities"))
        return self.without_network() if named else self

    def to_file(self) -> Model:
        """Return the model as arrays and JSON."""
        policy, classifier = self.policy, self.policy.classifier
        network = self.network or Model({"name": "em-policy"}, {})
        arrays = dict(zip(_ARRAYS, classifier[:-1], strict=True)) if classifier else {}
        record = {
            "features_version": FEATURES_VERSION,
            "axes": self.axes,
            "raw_type": self.raw_type,
            "raw_range": list(self.raw_range),
            "order": policy.order,
            "context": policy.context,
            "inclusions": policy.inclusions,
            "features": list(policy.features),
            "depth": classifier.depth if classifier else None,
            "affinities": self.affinities,
            "voxel_size": self.voxel_size and list(self.voxel_size),
            "membranes": self.membranes,
        }
        return Model(
            network.architecture,
            network.weights | arrays,
            network.preprocessing | {"em": record},
            policy.threshold,
            self.about | {"target": "neurons", "network": network.about},
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file."""
        save_model(self.to_file(), path)


def raw_type(volume: Volume) -> str:
    """Name the type of a volume's raw data, with all floats alike."""
    dtype = np.dtype(volume.arrays["raw"].dtype)
    return "float" if dtype.kind == "f" else dtype.name


def load_em_model(model: str | os.PathLike[str] | EmModel, axes: int | None = None) -> EmModel:
    """Read a model file, a shipped model, or "mean" for the policy that needs no training.

    Args:
        axes: 2 or 3. "mean" does either, by default 3; a trained model must agree.

    >>> load_em_model("mean").with_policy(threshold=0.4).policy.threshold
    0.4
    """
    if model == "mean":
        return EmModel(Policy(inclusions=False), axes or 3)
    loaded = model if isinstance(model, EmModel) else from_file(load_model(model), str(model))
    if axes not in (None, loaded.axes):
        raise UsageError(f"the model was trained in {loaded.axes}D and cannot run in {axes}D")
    return loaded


def from_file(file: Model, name: str) -> EmModel:
    """Make an EM model of a model file's content, checking it. `name` is for messages."""
    if "em" not in file.preprocessing:
        raise UsageError(f"{name}: not an EM model; make one with `jaxvessel em train`")
    try:
        preprocessing, about = dict(file.preprocessing), dict(file.about)
        record, network_about = preprocessing.pop("em"), about.pop("network")
        if record["features_version"] not in (1, FEATURES_VERSION):
            raise ValueError("it comes from another version of jaxvessel")
        features, (low, high) = tuple(record["features"]), record["raw_range"]
        if record["axes"] not in (2, 3) or features[0] != "boundary" or not low < high:
            raise ValueError("its settings are damaged")
        if record["features_version"] == 1:
            record = record | {"affinities": False, "voxel_size": None}
            alone = {f"perceptron.{key}": array for key, array in FOREST_ALONE.items()}
            file = replace(file, weights=file.weights | alone)
            about, network_about = _without_file_names(about), _without_file_names(network_about)
        depth, voxel_size = record["depth"], record["voxel_size"]
        classifier = None if depth is None else _classifier(file, depth, len(features))
        flags = bool(record["context"]), bool(record["inclusions"])
        policy = Policy(file.threshold, record["order"], *flags, classifier, features)
        weights = {k: v for k, v in file.weights.items() if k not in _ARRAYS}
        network = Model(file.architecture, weights, preprocessing, about=network_about)
        return EmModel(
            policy,
            record["axes"],
            network if weights else None,
            record["raw_type"],
            (low, high),
            about,
            record["affinities"],
            voxel_size and checked_voxel_size(voxel_size),
            record.get("membranes"),
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"{name}: cannot be used as an EM model ({error})") from error


def _without_file_names(about: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the names that version 1 recorded, so that no model made from this one inherits them."""
    return {key: value for key, value in about.items() if key != "volumes"}


def _classifier(file: Model, depth: int, channels: int) -> Classifier:
    """Return the stored classifier, checked in full, because the compiled code checks no bounds."""
    arrays = [file.weights[name] for name in _ARRAYS]
    roots, splits, cuts, values, hidden, output, shares = arrays
    count, features = len(cuts), feature_count(row_length(channels, brief=False))
    forest_shapes = [(len(roots),), (count, 3), (count,), (count,)]
    other_shapes = [(len(hidden), len(output) - 1), (len(output),), (3,)]
    if not (
        [array.dtype.name for array in arrays] == list(_ARRAYS.values())
        and [array.shape for array in arrays] == forest_shapes + other_shapes
        and max(roots.max(), splits[:, 1:].max()) < count
        and splits[:, 0].max() < features
        and 1 <= len(hidden) <= features + 1
        and all(np.all((array >= 0) & (array <= 1)) for array in (values, shares))
        and all(np.isfinite(array).all() for array in (hidden, output))
        and 0 <= depth <= MOST_DEPTH
    ):
        raise ValueError("its classifier is damaged")
    return Classifier(roots, splits, cuts, values, hidden, output, shares, int(depth))
