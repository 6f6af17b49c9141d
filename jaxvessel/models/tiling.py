"""What a network and the engine tell each other."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """The windows that a network takes. The same figures hold along every axis.

    Attributes:
        windows_px: Allowed sides of an input window. Each shape that is used compiles once.
        halo_px: How far an output pixel can see. Windows overlap by twice this.
        trims: True if the output lacks the halo on every side, and the image must be padded.
            False if it has the window's size and is right up to an edge of the image.
        batch_px: About how many window pixels an accelerator should be given at once.
    """

    windows_px: tuple[int, ...]
    halo_px: int
    trims: bool = False
    batch_px: int = 4 * 560**2


@dataclass(frozen=True)
class Backend:
    """Where a network is about to run: "cpu", "gpu" or "tpu", and the dtype of its products.

    With `plain`, a network must use XLA's own operations, and none of our kernels.
    """

    platform: str = "cpu"
    dtype: str = "float32"
    plain: bool = False

    @property
    def has_kernels(self) -> bool:
        """Whether our own kernels may run here."""
        return self.platform == "cpu" and not self.plain
