"""Compiles some of the kernels of `segment` on a second core, in the first run after installing.

Numba compiles one function at a time in a process. So a child begins with the kernels that a
photograph needs last, and the two meet in the middle through the cache on disk.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from jaxvessel.cores import usable_cores


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Run the child while the block runs, unless the kernels are cached or no core is spare."""
    from jaxvessel_kernels.disk_cache import is_cached

    if usable_cores() < 2 or is_cached("enlarge"):
        yield
        return
    # It only saves time, and the run itself will report whatever goes wrong.
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as child:
        try:
            yield
        finally:
            child.kill()


def _compile() -> None:
    import numpy as np

    from jaxvessel import io
    from jaxvessel.fundus.frame import Frame

    inside = np.ones((8, 8), bool)
    frame = Frame("blank", np.zeros((8, 8, 3), np.uint8), inside, (0, 0, 8, 8), (8, 8))
    io.encode_runs_png(frame.restore_runs(inside), frame.shape)
    for network_kernel in "integer", "contrast":
        import_module(f"jaxvessel_kernels.{network_kernel}.cpu")


if __name__ == "__main__":
    _compile()
