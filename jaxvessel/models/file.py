"""The model file: safetensors with one JSON record. Nothing is ever unpickled."""

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from jaxvessel.errors import UsageError
from jaxvessel.files import replace_file

FORMAT_VERSION = 1
_CALIBRATION = "int8/"  # begins the names of the calibration's arrays in a file
_MADE_FROM = "weights.sha256"
_SHIPPED = Path(__file__).parent / "weights"


@dataclass(frozen=True, eq=False)
class Model:
    """A trained model.

    Attributes:
        architecture: `name` picks the network; the rest are its arguments.
        weights: Arrays by name.
        preprocessing: What must be done to an input first, such as its working scale.
        threshold: The probability from which a pixel counts as foreground.
        about: What it finds (`target`), and what it was trained on and how.
        calibration: Arrays by name with which a U-Net runs in int8, from `training.calibrate`.
            Without them, or if the weights have changed since, it runs in floating point.

    Example:
        >>> model = load_model("default")
        >>> model.about["target"], replace(model, threshold=0.9).checksum == model.checksum
        ('vessels', False)
    """

    architecture: dict[str, Any]
    weights: dict[str, np.ndarray] = field(repr=False)
    preprocessing: dict[str, Any] = field(default_factory=dict)
    threshold: float = 0.5
    about: dict[str, Any] = field(default_factory=dict)
    calibration: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        record = {key: getattr(self, key) for key in _RECORD} | {"format": FORMAT_VERSION}
        arrays = self.weights | {_CALIBRATION + name: a for name, a in self.calibration.items()}
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        return safetensors.numpy.save(arrays, {"jaxvessel": json.dumps(record, sort_keys=True)})

    @cached_property
    def checksum(self) -> str:
        """SHA-256 of the model's file without its calibration, so one for every precision."""
        return hashlib.sha256(replace(self, calibration={}).to_bytes()).hexdigest()

    def with_calibration(self, calibration: dict[str, np.ndarray]) -> "Model":
        """Return the model with this calibration, marked as made from its present weights."""
        return replace(self, calibration=calibration | {_MADE_FROM: _digest(self.weights)})

    @cached_property
    def calibration_checksum(self) -> str | None:
        """SHA-256 of the calibration, or None if the model has none that suits its weights."""
        made_from = self.calibration.get(_MADE_FROM)
        if made_from is None or not np.array_equal(made_from, _digest(self.weights)):
            return None
        return _digest(self.calibration).tobytes().hex()


def _digest(arrays: dict[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


_RECORD = ("architecture", "preprocessing", "threshold", "about")


def shipped_models() -> list[str]:
    """Return the names of the models that come with the package.

    Example:
        >>> "default" in shipped_models()
        True
    """
    return sorted(path.stem for path in _SHIPPED.glob("*.safetensors"))


def load_model(model: str | os.PathLike[str] | Model) -> Model:
    """Read a shipped model by its name, or a model file by its path.

    Example:
        >>> load_model("default").architecture["name"]
        'unet'
    """
    if isinstance(model, Model):
        return model
    path = _SHIPPED / f"{model}.safetensors" if model in shipped_models() else Path(model)
    if not path.is_file():
        shipped = ", ".join(shipped_models())
        raise UsageError(f"{model}: no such model file, and not a shipped model ({shipped})")
    try:
        with safe_open(path, "numpy") as file:
            record = json.loads(file.metadata()["jaxvessel"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if record["format"] <= FORMAT_VERSION:
            names = [name for name in weights if name.startswith(_CALIBRATION)]
            calibration = {name.removeprefix(_CALIBRATION): weights.pop(name) for name in names}
            fields = {key: record[key] for key in _RECORD}
            return Model(weights=weights, calibration=calibration, **fields)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path}: damaged, or not a jaxvessel model file ({error})") from error
    raise UsageError(f"{path}: model format {record['format']} needs a newer jaxvessel")


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model file. It appears only when it is whole.

    Example:
        >>> save_model(load_model("default"), "copy.safetensors")
        >>> load_model("copy.safetensors").checksum == load_model("default").checksum
        True
    """
    replace_file(Path(path), model.to_bytes())
