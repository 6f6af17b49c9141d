"""The recipes by which fundus U-Nets are trained and fine-tuned."""

from dataclasses import dataclass, field, replace
from typing import Any

_WINDOWS_PX = [560, 768, 1024]


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a training run, but for the data and the seed.

    Attributes:
        target: The index column to learn: `vessels`, `av` or `disc`.
        architecture: The network.
        diameter_px: A field of view is resized into this range, in training and in use.
        steps: Optimiser steps.
        batch_size: Crops in a step.
        crop_px: Their side.
        learning_rate: The peak.
        weight_decay: Decoupled, on kernels.
        zoom: The range by which crops are enlarged.
        degradation: The share of each step's crops that are made to look like another camera's.
        impaired_share: The share of each step's crops that are made hazy, small or compressed.
        shares: How often each `dataset` is drawn. One that is not named has a share of 1, and one
            with a share of 0 is not read.
        no_retina_share: The share of crops from pictures of other things, which hold no target.
        teacher: A model to imitate, which also labels the photographs that have no labels.
        teacher_shares: How much the teacher counts beside each `dataset`'s labels; by default half.
        parent_share: A fine-tuned model's weights are averaged with those that it started from,
            which count for this share. That keeps more of what they knew.
        exact_share: The share of crops that are only mirrored and turned by right angles, and so
            stay as sharp as a photograph in use.
    """

    target: str
    architecture: dict[str, Any]
    diameter_px: tuple[int, int]
    steps: int
    batch_size: int = 32
    crop_px: int = 192
    learning_rate: float = 4e-3
    weight_decay: float = 0.05
    zoom: tuple[float, float] = (0.65, 1.4)
    degradation: float = 1.0
    shares: dict[str, float] = field(default_factory=dict)
    no_retina_share: float = 0.0
    teacher: str | None = None
    impaired_share: float = 0.0
    teacher_shares: dict[str, float] = field(default_factory=dict)
    parent_share: float = 0.0
    exact_share: float = 0.4


def _unet(widths: list[int], down: list[int], up: list[int], **options: Any) -> dict[str, Any]:
    shape = {"widths": widths, "convs_down": down, "convs_up": up, "windows_px": _WINDOWS_PX}
    return {"name": "unet", "channels": 3, "classes": 1, "local_contrast": True, **shape, **options}


# ORVS is drawn less because its labels are thinner than those of the other sets.
_VESSEL_SHARES = {
    **{"DRIVE": 5.0, "STARE": 1.5, "CHASE_DB1": 1.5, "HRF": 2.0},
    **{"TONGREN": 1.0, "ORVS": 0.3, "IOSTAR": 0.7, "DRISHTI": 0.7, "DRIONS": 0.5},
}

_TEACHER = Recipe(
    "vessels",
    _unet([32, 64, 96, 128], [2, 2, 2, 2], [4, 4, 2], passes=2),
    (512, 1024),
    steps=16_000,
    degradation=0.7,
    shares=_VESSEL_SHARES,
    no_retina_share=0.03,
)

RECIPES = {
    "teacher": _TEACHER,
    "default": replace(
        _TEACHER,
        architecture=_unet([16, 32, 64, 64], [2, 2, 2, 2], [2, 4, 2]),
        steps=40_000,
        teacher="accurate",
    ),
    "accurate": replace(
        _TEACHER, steps=40_000, shares=_VESSEL_SHARES | {"ORVS": 0.7}, teacher="accurate"
    ),
    "av": Recipe(
        "av",
        _unet([16, 32, 64, 96, 128], [2, 2, 2, 2, 4], [2, 2, 2, 2], classes=2, windows_px=[768]),
        (768, 768),
        steps=9_000,
        batch_size=8,
        crop_px=416,
        zoom=(0.75, 1.3),
        degradation=0.7,
        shares={"DRIVE": 1.5, "IOSTAR": 0.6},
    ),
    "disc": Recipe(
        "disc",
        _unet([16, 32, 48, 64, 64], [1, 2, 2, 2, 2], [1, 1, 1, 1], windows_px=[384]),
        (384, 384),
        steps=3_000,
        batch_size=12,
        crop_px=288,
        zoom=(0.6, 1.4),
        shares={"DRISHTI": 2.0, "DRIONS": 2.0},
        no_retina_share=0.03,
    ),
}

# What fine-tuning changes in a model's own recipe.
FINE_TUNING: dict[str, Any] = {
    "steps": 400,
    "batch_size": 8,
    "learning_rate": 5e-4,
    "teacher": None,
    "parent_share": 0.0,
}

# These sets repeat others' photographs, or are kept back to judge the models on.
_UNREAD = dict.fromkeys(["DRISHTI_CUP", "ORDS", "FIVES224", "PALM", "RIDB"], 0.0)

# The further changes of `--recipe robust`, by the model's target.
ROBUST: dict[str, dict[str, Any]] = {
    "vessels": {
        "steps": 11_000,
        "batch_size": 16,
        "learning_rate": 9e-4,
        "crop_px": 160,
        "zoom": (0.55, 1.3),
        "degradation": 0.5,
        "impaired_share": 0.375,
        "shares": {
            **{"DRIVE": 4.5, "STARE": 1.6, "CHASE_DB1": 1.4, "HRF": 3.2, "TONGREN": 2.0},
            **{"ORVS": 0.8, "IOSTAR": 1.1, "ARIA": 3.2},
            **{"ODIR": 0.4, "IDRID": 0.4, "DRISHTI": 0.2, "DRIONS": 0.1},
            **_UNREAD,
        },
        "no_retina_share": 0.02,
        "teacher": "accurate",
        "teacher_shares": {"ARIA": 0.0, "ORVS": 0.25, "TONGREN": 0.25, "HRF": 0.25},
        "parent_share": 0.2,
    },
    "av": {
        "steps": 5_000,
        "batch_size": 4,
        "learning_rate": 4e-4,
        "crop_px": 352,
        "zoom": (0.75, 1.4),
        "impaired_share": 0.25,
        "shares": {
            **_UNREAD,
            **{"DRIVE": 1.6, "HRF": 1.1, "TONGREN": 1.1, "IOSTAR": 0.6},
            **{"ODIR": 1.0, "IDRID": 0.6, "ORDS": 0.5, "CHASE_DB1": 0.4, "STARE": 0.2, "ORVS": 0.3},
            **{"ARIA": 0.0, "DRISHTI": 0.0, "DRIONS": 0.0},
        },
        "teacher": "av",
        "teacher_shares": {"DRIVE": 0.0, "HRF": 0.0, "TONGREN": 0.0, "IOSTAR": 0.0},
        "parent_share": 0.3,
    },
}
