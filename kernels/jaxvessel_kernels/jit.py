"""How the fundus kernels are compiled, and two instructions on bits that Numba does not name."""

from typing import Any

import numpy as np
from numba import extending, njit, types

# A check for division by zero would keep loops from being vectorised. Each wrapper that is left
# out shortens the first run, which compiles.
_OPTIONS: Any = {"error_model": "numpy", "no_cfunc_wrapper": True}
kernel: Any = njit(nogil=True, cache=True, **_OPTIONS)
# For what only kernels call. Python must not: it has no wrapper for that.
inlined: Any = njit(forceinline=True, **_OPTIONS | {"no_cpython_wrapper": True})
# An unsigned index is spared the test for counting from the end.
at: Any = np.uintp
_intrinsic: Any = extending.intrinsic


@_intrinsic
def lowest_bit(context: Any, word: Any) -> Any:
    """The place of the lowest set bit of an integer that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.cttz(args[0], context.get_constant(types.boolean, True))
        return context.cast(builder, place, word, types.intp)

    return types.intp(word), emit


@_intrinsic
def count_bits(context: Any, word: Any) -> Any:
    """How many bits of an integer are set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, builder.ctpop(args[0]), word, types.intp)

    return types.intp(word), emit
