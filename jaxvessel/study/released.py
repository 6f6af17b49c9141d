"""The protocols that release 0.1.0 would have declared. It wrote none, and its rows are fixed."""

from dataclasses import replace

from jaxvessel.study.protocol import Measure, Protocol, Reason, Tally


def _unmeasured(code: str, meaning: str, pattern: str) -> Reason:
    return Reason(code, meaning, {"unmeasured": pattern})


_WHY_EMPTY = (
    _unmeasured("no_classes", "no arteries and veins", "no artery and vein masks"),
    _unmeasured("disc_cut", "disc cut by the edge of the field", "disc cut"),
    _unmeasured("no_disc", "no disc found", "avr: disc "),
    _unmeasured("zone_hidden", "under half of zone B visible", "avr: under half"),
    _unmeasured("few_arteries", "fewer than six arteries", r"avr: \d of 6 arteries"),
    _unmeasured("few_veins", "fewer than six veins", r"avr: \d of 6 veins"),
)
_FLAGS = {
    "blurred": "flagged as blurred",
    "exposure": "flagged as too dark or too bright",
    "obscured": "flagged as partly obscured",
    "uncertain": "flagged for uncertain vessels",
}
_SCALES = {
    "list": "the study's list",
    "option": "one pixel size for all",
    "dicom": "the DICOM file",
    "disc": "an assumed disc diameter",
}
_SEGMENTED = Protocol(
    "photograph",
    failures=[Reason("not_a_retina", "no retina found", {"reason": "no retina found"})],
    main=[Measure("vessel share", ["vessel_share"])],
    not_averaged=["width_px", "height_px", "disc_x_px", "disc_y_px", "um_per_px"],
    scale_column="fov_diameter_px",
    methods="Vessels were segmented inside the field of view.",
)
_MEASURED = replace(
    _SEGMENTED,
    exclusions=[Reason(flag, meaning, {"quality_flags": flag}) for flag, meaning in _FLAGS.items()],
    main=[
        Measure("AVR", ["avr"], _WHY_EMPTY),
        Measure("CRAE", ["crae_um", "crae_px"], _WHY_EMPTY),
        Measure("CRVE", ["crve_um", "crve_px"], _WHY_EMPTY),
        Measure("arterial tortuosity", ["artery_arc_chord"]),
        Measure("venous tortuosity", ["vein_arc_chord"]),
        Measure("fractal dimension", ["vessel_fractal_dimension"]),
        Measure("vessel density", ["vessel_density"]),
    ],
    methods="Widths were read from masks of the vessels. The central retinal artery and vein "
    "equivalents (CRAE, CRVE) combine the six widest vessels between 2 and 3 disc radii from the "
    "centre of the disc (Knudtson et al. 2003), and AVR is their ratio. Tortuosity is arc length "
    "over chord length, and fractal dimension the box-counting dimension of the centrelines.",
    tallies=[Tally("pixel_size_source", "The scale in microns came from", _SCALES)],
    references=[
        "Knudtson MD, Lee KE, Hubbard LD, Wong TY, Klein R, Klein BEK. Revised formulas for "
        "summarizing retinal vessel diameters. Curr Eye Res 2003;27(3):143-149."
    ],
)
# Each kind of folder is known by a column. The first that fits counts.
RELEASED = {
    "quality_flags": _MEASURED,
    "avr": replace(_MEASURED, noun="mask"),
    "vessel_share": _SEGMENTED,
}
