"""Where microns come from, and which pixel sizes are refused."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxvessel.errors import InputError, UsageError
from jaxvessel.io.tables import cell, parse_number

PIXEL_UM = (0.5, 100.0)
# Wide enough for any fundus camera and any adult eye, yet a slip of a factor of ten falls outside.
FIELD_UM = (2_000.0, 50_000.0)
DISC_UM = (700.0, 4_500.0)
DISC_FOVEA_UM = (3_000.0, 7_000.0)


@dataclass(frozen=True)
class Scale:
    """What is known of one image's pixel size. The first that is given counts."""

    listed: str = ""  # the cell of a list's `pixel_size_um` column
    option: float | None = None
    dicom: float | None = None
    disc_diameter_um: float | None = None  # an assumed size for the disc
    decimal_comma: bool = False  # whether the list writes decimals with a comma
    disc_fovea_um: float | None = None  # an assumed distance, which outranks the disc's size

    def __post_init__(self) -> None:
        _check("pixel size", self.option, PIXEL_UM)
        _check("disc diameter", self.disc_diameter_um, DISC_UM)
        _check("distance from disc to fovea", self.disc_fovea_um, DISC_FOVEA_UM)

    def settings(self) -> dict[str, float | None]:
        """Return the options, which a resumed run must share with the first."""
        options = {"pixel_size_um": self.option, "disc_diameter_um": self.disc_diameter_um}
        return options | ({"disc_fovea_um": self.disc_fovea_um} if self.disc_fovea_um else {})

    def with_list(self, fields: Mapping[str, str], decimal_comma: bool) -> "Scale":
        """Return this scale with what one row of a list says."""
        return replace(
            self, listed=cell(dict(fields), "pixel_size_um"), decimal_comma=decimal_comma
        )

    def resolve(
        self, field_px: float, disc_px: float | None, disc_fovea_px: float | None = None
    ) -> tuple[float | None, str]:
        """Return the microns per pixel and their source, or None and the reason.

        A size that is refused does not fall back to the next source, as it may be a typing slip.
        """
        try:
            listed = parse_number(self.listed, "the list's pixel_size_um", self.decimal_comma)
        except InputError as error:
            return None, str(error).rstrip(".")
        if listed is not None:
            size, source = listed, "list"
        elif self.option is not None:
            size, source = self.option, "option"
        elif self.dicom is not None:
            size, source = self.dicom, "dicom"
        elif self.disc_fovea_um is not None and disc_fovea_px:
            size, source = self.disc_fovea_um / disc_fovea_px, "disc_fovea"
        elif self.disc_diameter_um is not None and disc_px:
            size, source = self.disc_diameter_um / disc_px, "disc"
        else:
            return None, "no pixel size"
        for what, pixels, (low, high) in [
            ("a pixel", 1.0, PIXEL_UM),
            ("the field", field_px, FIELD_UM),
            ("the disc", disc_px, DISC_UM),
        ]:
            if pixels and not low <= size * pixels <= high:
                return None, (
                    f"the {source} pixel size of {size:g} um is implausible, "
                    f"as {what} would be {size * pixels / 1000:.3g} mm wide"
                )
        return size, source


def _check(what: str, value: float | None, limits: tuple[float, float]) -> None:
    if value is not None and not limits[0] <= value <= limits[1]:
        raise UsageError(
            f"a {what} of {value:g} um is implausible: "
            f"give microns on the retina, from {limits[0]:g} to {limits[1]:g}"
        )
