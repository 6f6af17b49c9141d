"""What `segment` and `measure` tell `summary` and `report` about their rows."""

from collections.abc import Mapping
from typing import Any

from jaxvessel.fundus.landmarks import columns as landmarks
from jaxvessel.fundus.measure.columns import REASONS
from jaxvessel.fundus.measure.methods import METHODS, REFERENCES
from jaxvessel.fundus.stages.corrections import REFUSED, correction_stage
from jaxvessel.models import Model
from jaxvessel.study import Measure, Protocol, Reason, Tally

_UNGRADABLE = {
    landmarks.NOT_A_RETINA: "not a picture of a retina",
    "dark": "too dark to grade",
    "overexposed": "too bright to grade",
    "blurred": "too blurred to grade",
    "obscured": "too obscured to grade",
}
_FAILURES = (
    Reason("bad_correction", "an edited picture was refused", {"reason": f"^{REFUSED} "}),
    Reason(
        landmarks.NOT_A_RETINA, _UNGRADABLE[landmarks.NOT_A_RETINA], {"reason": "no retina found"}
    ),
)
BLANK_REASONS = {"black": "dark", "white": "overexposed"}  # by `field.blank_shade`
_BLANK_FAILURES = tuple(
    Reason(code, _UNGRADABLE[code], {"reason": f"no retina found: the picture is {shade}"})
    for shade, code in BLANK_REASONS.items()
)
_NOT_AVERAGED = (
    *("width_px", "height_px", "um_per_px"),
    *("disc_x_px", "disc_y_px", "fovea_x_px", "fovea_y_px"),
)
_TARGETS = {
    "model": "vessels",
    "av_model": "arteries and veins",
    "disc_model": "the optic disc",
    "landmark_model": "the other landmarks",
}
_PRECISION = Tally("precision", "The models ran in")


def _equivalents(suffix: str, label: str) -> list[Measure]:
    of_ratio, of_widths = (
        [Reason(code, text, {column: f"^{code}$"}) for code, text in REASONS.items()]
        for column in (f"avr{suffix}_reason", "width_reason")
    )
    # AVR bears more blur than the widths that it is the ratio of.
    why = of_ratio + [reason for reason in of_widths if reason.code.startswith("too_")]
    return [
        Measure(f"{label} AVR", [f"avr{suffix}"], of_ratio),
        Measure(f"{label} CRAE", [f"crae{suffix}_um", f"crae{suffix}_px"], why),
        Measure(f"{label} CRVE", [f"crve{suffix}_um", f"crve{suffix}_px"], why),
    ]


_MAIN = (
    *_equivalents("_big3", "three-vessel"),
    *_equivalents("", "six-vessel"),
    Measure("arterial tortuosity", ["artery_arc_chord"]),
    Measure("venous tortuosity", ["vein_arc_chord"]),
    Measure("fractal dimension", ["vessel_fractal_dimension"]),
    Measure("vessel density", ["vessel_density"]),
    Measure("cup-to-disc ratio", ["cup_disc_ratio"]),
)


def segment_protocol(
    models: Mapping[str, Model], names: Mapping[str, str], settings: Mapping[str, Any]
) -> Protocol:
    """Return the protocol of `segment`, given its models and the names of those that we ship."""
    found = [
        f"{_TARGETS.get(key, key)} with {_describe(m, names.get(key))}" for key, m in models.items()
    ]
    methods = f"It segmented {'; '.join(found)}."
    common: dict[str, Any] = {
        "noun": "photograph",
        "failures": _FAILURES if settings.get("measure") else (*_BLANK_FAILURES, *_FAILURES),
        "not_averaged": _NOT_AVERAGED,
        "scale_column": "fov_diameter_px",
    }
    if not settings.get("measure"):
        main = [Measure("vessel share", ["vessel_share"])]
        return Protocol(**common, main=main, methods=methods, tallies=[_PRECISION])
    sides = {"list": "the list", "dicom": "the DICOM header", "photograph": "the photograph"}
    return Protocol(
        **common,
        exclusions=[
            Reason(code, _UNGRADABLE[code], {"ungradable_reason": f"^{code}$"})
            for code in landmarks.REASONS
        ],
        main=_MAIN,
        view_column="centring",
        correctable=correction_stage().correctable,
        methods=f"{methods} {landmarks.METHODS} {METHODS}",
        tallies=[
            _scale_tally(settings),
            Tally("laterality_source", "The side came from", sides),
            _PRECISION,
        ],
        references=REFERENCES,
    )


def mask_protocol(settings: Mapping[str, Any]) -> Protocol:
    """Return the protocol of `measure`, which is given masks."""
    widths = {"photograph": "the photograph", "mask": "the mask alone"}
    return Protocol(
        "mask",
        main=_MAIN,
        not_averaged=_NOT_AVERAGED,
        scale_column="fov_diameter_px",
        methods=METHODS,
        tallies=[Tally("width_source", "Widths came from", widths), _scale_tally(settings)],
        references=REFERENCES,
    )


def _describe(model: Model, name: str | None) -> str:
    which = f'the model "{name}"' if name else "a model of the study's own"
    kind = {"unet": "a U-Net, "}.get(model.architecture.get("name", ""), "")
    return f"{which} ({kind}SHA-256 {model.checksum[:12]})"


def _scale_tally(settings: Mapping[str, Any]) -> Tally:
    assumed = {
        "option": ("a pixel size of", "pixel_size_um"),
        "disc": ("an assumed disc diameter of", "disc_diameter_um"),
        "disc_fovea": ("an assumed distance from disc to fovea of", "disc_fovea_um"),
    }
    wording = {"list": "the study's list", "dicom": "the DICOM file"} | {
        source: f"{words} {settings[key]:g} µm"
        for source, (words, key) in assumed.items()
        if settings.get(key)
    }
    start = "With no correction for eye length or refraction, the scale in microns came from"
    return Tally("pixel_size_source", start, wording)
