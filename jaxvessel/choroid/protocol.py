"""What `choroid` tells `summary` and `report` about its rows."""

from jaxvessel.choroid.scan import Options
from jaxvessel.models import Model
from jaxvessel.study import Measure, Protocol, Reason, Tally

_NO_SPACING = Reason("no_spacing", "the spacing is not known", {"axial_um": "^$"})
_NO_WIDTH = Reason("no_spacing", _NO_SPACING.meaning, {"lateral_um": "^$"})
_NO_FOVEA = Reason("no_fovea", "no fovea was found", {"fovea_column": "^$"})
_NO_RASTER = Reason("no_raster", "not a raster of known spacing", {"between_scans_um": "^$"})
_UNSEEN = Reason("unseen", "too little of the outer boundary can be seen")
_MAIN = (
    Measure("subfoveal thickness", ["subfoveal_thickness_um"], [_NO_SPACING, _NO_FOVEA, _UNSEEN]),
    Measure(
        "macular thickness", ["macular_thickness_um"], [_NO_SPACING, _NO_WIDTH, _NO_FOVEA, _UNSEEN]
    ),
    Measure("mean thickness", ["thickness_um"], [_NO_SPACING, _UNSEEN]),
    Measure("volume", ["volume_mm3"], [_NO_SPACING, _NO_WIDTH, _NO_RASTER, _UNSEEN]),
    Measure("vascularity index", ["cvi"], [_UNSEEN]),
)
_NOT_AVERAGED = (
    *("fovea_column", "fovea_scan", "scans", "rows", "columns"),
    *("axial_um", "lateral_um", "between_scans_um"),
)
_VUPPARABOINA = (
    "Vupparaboina KK, Nizampatnam S, Chhablani J, Richhariya A, Jana S. Automated estimation of "
    "choroidal thickness distribution and volume based on OCT images of posterior visual section. "
    "2015. doi:10.1016/j.compmedimag.2015.09.008."
)


def choroid_protocol(options: Options, model: Model) -> Protocol:
    """Return the main measurements and the methods of a run with these options and this model."""
    network = f"a U-Net (SHA-256 {model.checksum[:12]})"
    if options.method == "network":
        tracing = f"The inner and outer boundaries of the choroid were traced by {network}."
    else:
        tracing = (
            "The inner and outer boundaries of the choroid were traced by filters after "
            f"Vupparaboina et al. 2015, in the A-scans where {network} found a retina."
        )
    methods = (
        f"{tracing} The fovea was the pit in the retina's surface, unless its place was given. "
        "Thickness was measured along the A-scans: under the fovea, as the mean within 3 mm "
        "either side of it (macular), and as the mean over the scan. Volume was the sum of the "
        "B-scans' areas times their spacing, with no correction for the eye's curvature. The "
        "vascularity index was the share of the choroid that was no brighter than the local mean "
        "plus 0.2 standard deviations within 15 pixels. A value was left out if both boundaries "
        f"were seen in under {options.min_coverage:.0%} of its region."
    )
    return Protocol(
        "scan",
        main=_MAIN,
        not_averaged=_NOT_AVERAGED,
        view_column="pattern",
        methods=methods,
        tallies=[Tally("pattern", "The scan pattern was")],
        references=[] if options.method == "network" else [_VUPPARABOINA],
    )
