"""The paper's variants by name, and the schedules that train them. Imports nothing heavy."""

from dataclasses import dataclass, replace
from typing import Any

from jaxvessel.errors import UsageError
from jaxvessel.models import Model

PLAIN = (
    {"conv": 4, "width": 64, "pad": 0},
    {"conv": 3, "width": 64, "pad": 1},
    {"pool": 2},
    {"conv": 3, "width": 128, "pad": 1},
    {"conv": 3, "width": 128, "pad": 1},
    {"pool": 2},
)
NO_POOL = tuple({"conv": 3, "width": width, "pad": 1} for width in (64, 64, 128, 128))


@dataclass(frozen=True)
class Variant:
    """A network and the samples that it learns from.

    Attributes:
        layers, hidden, patch_px, output_px, normalise: As for `PatchNetwork`.
        balanced: Half of the samples are centred on a vessel.
        augment: "paper" for the paper's random transforms, "cameras" for those of `portable`, or
            "mirrors" for the eight orientations of a square.
        local_contrast: Normalise the whole photograph first, and bring it to one size.
        positions: Where samples may be centred: "eroded" (the whole patch is inside the field of
            view), "field" (its centre is) or "fine" (eroded, and touching no thick vessel).
        schedule: The one that is used unless another is named.
        steps, optimizer: The length of the short schedule, and the optimiser of all but the
            paper's: "adamw" or "muon".
    """

    layers: tuple[dict[str, int], ...] = PLAIN
    hidden: tuple[int, ...] = (512, 512)
    patch_px: int = 27
    output_px: int = 1
    normalise: str = "channel"
    balanced: bool = False
    augment: str | None = None
    local_contrast: bool = False
    positions: str = "eroded"
    schedule: str = "short"
    steps: int = 5_000
    optimizer: str = "adamw"

    @property
    def architecture(self) -> dict[str, Any]:
        """The network's arguments, as a model file records them."""
        return {
            "name": "liskowski",
            "layers": list(self.layers),
            "hidden": list(self.hidden),
            "patch_px": self.patch_px,
            "output_px": self.output_px,
            "normalise": self.normalise,
        }


def _variants() -> dict[str, Variant]:
    named = {
        "plain": Variant(),
        "gcn": Variant(normalise="gcn"),
        "zca": Variant(normalise="zca"),
        "augment": Variant(augment="paper", steps=6_000),
        "balanced": Variant(balanced=True),
        "no-pool": Variant(NO_POOL, steps=3_500),
    }
    for side in (3, 5, 7):
        for base in ("balanced", "no-pool"):
            # With many labels to a patch, twenty photographs are soon learnt by heart.
            named[f"{base}-sp{side}"] = replace(named[base], output_px=side, schedule="mirrored")
    for base in ("no-pool", "no-pool-sp5"):
        named[f"{base}-field"] = replace(named[base], positions="field")
    for base in ("balanced", "no-pool"):
        for name in (base, f"{base}-sp3", f"{base}-sp5"):
            named[f"{name}-fine"] = replace(named[name], patch_px=17, positions="fine")
    named["portable"] = replace(
        named["balanced-sp5"],
        augment="cameras",
        local_contrast=True,
        positions="field",
        schedule="short",
        steps=10_000,
        optimizer="muon",
    )
    return named


VARIANTS = _variants()


@dataclass(frozen=True)
class Schedule:
    """How a variant is trained.

    Attributes:
        steps, batch_size: The length of the run. None leaves the steps to the variant.
        learning_rate: Its highest value.
        samples_per_image: Draw this many positions once and reuse them. None draws afresh.
        init: As for `PatchNetwork`.
        mirrors: Show a variant that has no augmentation all eight mirrorings of its patches.
    """

    steps: int | None
    batch_size: int
    learning_rate: float
    samples_per_image: int | None
    init: str
    mirrors: bool = False


SCHEDULES = {
    "short": Schedule(None, 512, 2e-3, None, "he"),
    "mirrored": Schedule(5_000, 512, 2e-3, None, "he", mirrors=True),
    "paper": Schedule(30_000, 256, 1e-3, 20_000, "paper"),
}


def parse_recipe(recipe: str) -> tuple[Variant, str]:
    """Parse `liskowski[-VARIANT][-SCHEDULE]` into a variant and the name of a schedule."""
    schedule = next((name for name in SCHEDULES if recipe.endswith(f"-{name}")), None)
    name = recipe.removesuffix(f"-{schedule}").removeprefix("liskowski").removeprefix("-")
    name = name or "portable"
    if name not in VARIANTS:
        raise UsageError(
            f"there is no recipe {recipe!r}; after 'liskowski-' comes one of "
            f"{', '.join(VARIANTS)}, and then perhaps one of -{', -'.join(SCHEDULES)}"
        )
    return VARIANTS[name], schedule or VARIANTS[name].schedule


def with_stride(model: Model, stride_px: int | None) -> Model:
    """Return the model with its patches this far apart. None changes nothing."""
    if stride_px is None:
        return model
    if model.architecture.get("name") != "liskowski":
        raise UsageError("only a patch network, such as the model liskowski, takes a stride")
    side = model.architecture["output_px"]
    if not 1 <= stride_px <= side:
        raise UsageError(
            f"this model labels {side}x{side} pixels of each patch, so the stride must be from 1 "
            f"to {side}, not {stride_px}"
        )
    if stride_px == model.architecture.get("stride_px", 1):
        return model
    return replace(model, architecture=model.architecture | {"stride_px": stride_px})
