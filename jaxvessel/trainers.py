"""The one entry to training, which hands a run to the domain that its model belongs to."""

import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxvessel.errors import UsageError
from jaxvessel.models import Model, load_model
from jaxvessel.models.kinds import kind_of

if TYPE_CHECKING:
    from jaxvessel.fundus.recipes import Recipe

PathLike = str | os.PathLike[str]


def train(
    index: PathLike,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    recipe: "str | Recipe | None" = None,
    start_from: PathLike | Model | None = None,
    **options: Any,
) -> Model:
    """Train or fine-tune a model, write it to the file `out`, and return it.

    An interrupted run resumes from `OUT.checkpoint` when it is started again.

    Args:
        index: A folder of images, with `labels`. For a fundus or choroid model it may be a table
            of images and their labels, of which the `train` rows are used.
        out: The model file to write.
        labels: A folder of label pictures that are named after the images.
        recipe: "generic" for images of any kind, "choroid" for OCT, "landmarks" for the disc, the
            cup and the fovea, or another fundus recipe or its name.
            By default the fundus recipe "default".
        start_from: A model to fine-tune. The result is of the same kind.
        **options: `validation_share`, `seed`, `steps`, `batch_size`, `learning_rate`, `progress`,
            and the others of `fundus.train.train_fundus`, `generic.train.train_generic` or
            `choroid.train_choroid`.

    Example:
        >>> brief = {"start_from": "choroid", "steps": 1, "batch_size": 1, "progress": False}
        >>> model = train("scans", "mine.safetensors", labels="tracings", **brief)
        >>> kind_of(model), model.checksum == load_model("mine.safetensors").checksum
        ('choroid', True)
    """
    kind = _kind(recipe, start_from)
    if kind == "fundus" and _finds_landmarks(recipe, start_from):
        kind = "landmark"
    trainer, accepted = _trainer(kind)
    if labels is not None:
        options["labels"] = labels
    elif kind == "generic":
        raise UsageError("a generic model is trained from two folders: IMAGES --labels LABELS")
    if unsuited := options.keys() - accepted:
        raise UsageError(f"the option {min(unsuited)} does not apply to a {kind} model")
    if kind == "fundus":
        options["recipe"] = recipe
    return trainer(index, out, start_from=start_from, **options)


def _kind(recipe: "str | Recipe | None", start_from: PathLike | Model | None) -> str:
    """Return the kind of model to make: that of the model to fine-tune, or else the recipe's."""
    asked = str(recipe) if recipe in ("generic", "choroid") else "fundus"
    kind = asked if start_from is None else kind_of(load_model(start_from))
    name = "the model" if isinstance(start_from, Model) else start_from
    if kind not in ("fundus", "generic", "choroid"):
        raise UsageError(f"{name}: only a fundus, choroid or generic model can be fine-tuned")
    if recipe is not None and kind != asked:
        raise UsageError(
            f"{name} is a {kind} model, and stays one when it is fine-tuned. "
            "Give either a recipe or a model to start from"
        )
    return kind


def _finds_landmarks(recipe: "str | Recipe | None", start_from: PathLike | Model | None) -> bool:
    from jaxvessel.fundus.landmarks.network import finds_landmarks

    if recipe is None and start_from is not None:
        return finds_landmarks(load_model(start_from))
    return recipe == "landmarks"


def _trainer(kind: str) -> tuple[Callable[..., Model], set[str]]:
    """Import the function that trains this kind of model, and name the options that it takes."""
    functions: list[Callable[..., Any]]
    if kind == "generic":
        from jaxvessel.generic.train import train_generic

        functions = [train_generic]
    elif kind == "landmark":
        from jaxvessel.fundus.landmarks.train import train_landmarks

        functions = [train_landmarks]
    elif kind == "choroid":
        from jaxvessel.choroid import train_choroid

        functions = [train_choroid]
    else:
        from jaxvessel.fundus.recipes import Recipe
        from jaxvessel.fundus.train import train_fundus

        functions = [train_fundus, Recipe]
    return functions[0], {name for f in functions for name in inspect.signature(f).parameters}
