"""Which photographs a model has learnt from, so that they are not scored as if they were new."""

import hashlib
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from jaxvessel import io
from jaxvessel.cores import usable_cores
from jaxvessel.errors import InputError
from jaxvessel.fundus.index import Row
from jaxvessel.models import Model
from jaxvessel.parallel import ordered_map

RUN_FILE = "training_set.json"

_BITS, _GRID_PX = 256, 64
MOST_DIFFERING_BITS = 48  # docs/validation/fingerprints.md gives the margins on either side
# Version 0.1 wrote no RUN_FILE. These are the datasets behind the models that it shipped, by the
# start of their checksums.
_NINE_SETS = "CHASE_DB1 DRIONS DRISHTI DRIVE HRF IOSTAR ORVS STARE TONGREN"
_FIRST_RELEASE = {
    "d85c79ca": _NINE_SETS,  # default
    "7e1526cc": _NINE_SETS,  # accurate
    "e5b0fa21": "DRIVE HRF IOSTAR TONGREN",  # av
    "aa809f99": "DRIONS DRISHTI HRF IOSTAR",  # disc
    "75115a84": "DRIVE",  # liskowski
    "bc679b30": "",  # som
}
_PUBLIC_SETS = Path(__file__).with_name("public_sets.json")


def fingerprint(pixels: np.ndarray) -> str:
    """Return 64 hex digits that hardly change when a photograph is saved again or resized.

    Each bit is the sign of a fixed random sum over the detail of the uint8 (h, w, channels)
    picture. That is enough to recognise a photograph that one already holds, and far too little
    to draw it. Model files store these digits, so the method must never change, and it therefore
    finds the lit part of the picture by a rule of its own.
    """
    small = cv2.resize(pixels, (8 * _GRID_PX,) * 2, interpolation=cv2.INTER_AREA)
    grey = np.atleast_3d(small).mean(-1, dtype=np.float32)
    black, bright = np.percentile(grey, [1, 90])
    lit = cv2.medianBlur((grey >= black + 0.15 * (bright - black)).view(np.uint8), 9)
    x, y, width, height = cv2.boundingRect(lit) if lit.any() else (0, 0, *lit.shape)
    grey, inside = (
        cv2.resize(
            plane[y : y + height, x : x + width].astype(np.float32),
            (_GRID_PX, _GRID_PX),
            interpolation=cv2.INTER_AREA,
        )
        for plane in (grey, lit)
    )
    # The rim and the broad shading are left out, because all photographs share them.
    core = cv2.erode((inside > 0.9).astype(np.float32), np.ones((5, 5)), borderValue=0)

    def local_mean(values: np.ndarray, sigma_px: float) -> np.ndarray:
        total, weight = (cv2.GaussianBlur(v, (0, 0), sigma_px) for v in (values * core, core))
        return total / (weight + 1e-6)

    detail = local_mean(grey, 0.9) - local_mean(grey, 1.8)
    detail *= core / np.sqrt(local_mean(detail**2, 4) + 0.02)
    return np.packbits(_random_signs() @ detail.ravel() > 0).tobytes().hex()


@cache
def _random_signs() -> np.ndarray:
    # From a hash, because NumPy does not promise the same random numbers in every version.
    stream = hashlib.shake_128(b"jaxvessel").digest(_BITS * _GRID_PX**2 // 8)
    return np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(_BITS, -1) - np.float32(0.5)


def read_fingerprints(rows: Sequence[Row]) -> list[str | None]:
    """Return the fingerprint of each row's photograph, or None where it cannot be read."""

    def read(row: Row) -> str | None:
        try:
            return fingerprint(io.read_image(row.image, min_side_px=8 * _GRID_PX).pixels)
        except InputError:
            return None

    return list(ordered_map(read, rows, usable_cores()))


@dataclass(frozen=True)
class TrainingSet:
    """The photographs that shaped a model's weights or threshold, or those of its ancestors.

    Attributes:
        fingerprints: The photographs' fingerprints, by the name of their dataset.
        complete: False if the model, or an ancestor, learnt from photographs that it did not list.
    """

    fingerprints: Mapping[str, Sequence[str]] = field(default_factory=dict)
    complete: bool = True

    @classmethod
    def of_rows(cls, rows: Sequence[Row]) -> "TrainingSet":
        """Return the set that holds these rows' photographs."""
        found: dict[str, list[str]] = {}
        for row, mark in zip(rows, read_fingerprints(rows), strict=True):
            found.setdefault(row.dataset, []).extend([mark] if mark else [])
        return cls({dataset: sorted(marks) for dataset, marks in found.items()})

    @classmethod
    def of_model(cls, model: Model) -> "TrainingSet":
        """Return all that a model has learnt from, directly or through a parent or a teacher."""
        about = model.about
        if "training_set" in about:
            return cls(**about["training_set"])
        # Files from version 0.1 give only a count for each dataset.
        counts: dict[str, int] = {}
        for role in ("trained_on", "unlabelled", "validated_on"):
            for dataset, count in about.get(role, {}).items():
                counts[dataset] = counts.get(dataset, 0) + count
        public = public_sets().fingerprints
        own = {dataset: public.get(dataset, []) for dataset in counts}
        found = cls(own, all(len(own[dataset]) == count for dataset, count in counts.items()))
        has_ancestor = about.get("started_from") or about.get("recipe", {}).get("teacher")
        return found | public_sets() if has_ancestor else found

    @classmethod
    def of_models(cls, models: Iterable[Model]) -> "TrainingSet":
        """Return all that any of these models has learnt from."""
        return reduce(operator.or_, map(cls.of_model, models), cls())

    @classmethod
    def of_folder(cls, out: Path, settings: Mapping[str, Any]) -> "TrainingSet":
        """Return the training set of the models behind an output folder with these settings."""
        try:
            return cls(**json.loads((out / RUN_FILE).read_bytes()))
        except FileNotFoundError:
            starts = {str(value)[:8] for key, value in settings.items() if key.endswith("model")}
            if starts <= set(_FIRST_RELEASE):
                names = sorted({name for start in starts for name in _FIRST_RELEASE[start].split()})
                return cls({name: public_sets().fingerprints[name] for name in names})
            return cls(public_sets().fingerprints, complete=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{out / RUN_FILE}: the file is damaged ({error})") from error

    def __or__(self, other: "TrainingSet") -> "TrainingSet":
        merged = {
            name: sorted({*self.fingerprints.get(name, ()), *other.fingerprints.get(name, ())})
            for name in sorted({*self.fingerprints, *other.fingerprints})
        }
        return TrainingSet(merged, self.complete and other.complete)

    def dataset_of(self, mark: str | None) -> str | None:
        """Return the dataset that holds the photograph with this fingerprint, or else None."""
        if mark is None:
            return None
        for dataset, words in self._words.items():
            differing = np.bitwise_count(words ^ _as_words([mark])).sum(1)
            if (differing <= MOST_DIFFERING_BITS).any():
                return dataset
        return None

    def shared_datasets(self, rows: Sequence[Row]) -> set[str]:
        """Return the datasets of this set that the rows draw on, by name or by photograph."""
        if not self.fingerprints:
            return set()
        names = {row.dataset.casefold() for row in rows}
        found = {self.dataset_of(mark) for mark in read_fingerprints(rows)}
        return {name for name in self.fingerprints if name in found or name.casefold() in names}

    def to_json(self) -> dict[str, Any]:
        """Return the set as a model file or an output folder records it."""
        return {"fingerprints": dict(self.fingerprints), "complete": self.complete}

    @cached_property
    def _words(self) -> dict[str, np.ndarray]:
        return {dataset: _as_words(marks) for dataset, marks in self.fingerprints.items()}


def _as_words(marks: Iterable[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(marks)), np.uint64).reshape(-1, _BITS // 64)


@cache
def public_sets() -> TrainingSet:
    """Return the training photographs of the public datasets behind version 0.1's models."""
    return TrainingSet(json.loads(_PUBLIC_SETS.read_bytes()))


def run_files(models: Iterable[Model]) -> dict[str, bytes]:
    """Return the file by which an output folder tells `evaluate` what its models learnt from."""
    return {RUN_FILE: json.dumps(TrainingSet.of_models(models).to_json()).encode()}
