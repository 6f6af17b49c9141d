"""Finds which of a folder's files are the B-scans of one volume."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from jaxvessel.archive import Input
from jaxvessel.choroid import vendors
from jaxvessel.errors import InputError
from jaxvessel.io import SUFFIXES, read_stack

_MAY_HOLD_STACKS = (".tif", ".tiff", ".dcm", ".dicom")
_LARGEST_SLICE_BYTES = 2**24
_FEWEST_SHARED_NUMBERS = 3  # Random names may share one or two by chance.


def heyex_export(files: Mapping[str, Input]) -> list[str]:
    """List a folder's one HEYEX XML file and its pictures, or nothing if it is no such export."""
    xml = [name for name in files if name.lower().endswith(".xml")]
    try:
        if len(xml) == 1 and vendors.is_heyex_xml(files[xml[0]].read()):
            return xml + [name for name in files if name.lower().endswith(SUFFIXES)]
    except InputError:
        pass  # The file will get its own row, with the cause.
    return []


def slices_among(files: Mapping[str, Input], *, forced: bool) -> list[str]:
    """List the largest set of a folder's pictures whose names differ in one number, in order.

    If `forced` and there is no such set, every picture is listed.
    """
    pictures = [name for name in files if name.lower().endswith(SUFFIXES)]
    # Of equal families the later wins: the last number in a name is the likeliest to count slices.
    family = [name for _, name in max(reversed(_families(pictures)), key=len, default=[])]
    if forced and len(family) <= max(len(pictures) // 2, 1):
        family = pictures
    return family if len(family) > 1 and not _is_stack(files[family[0]]) else []


def _is_stack(file: Input) -> bool:
    if not file.name.lower().endswith(_MAY_HOLD_STACKS):
        return False
    try:
        return file.size > _LARGEST_SLICE_BYTES or len(read_stack(file.read()).pixels) > 1
    except InputError:
        return False


def check_numbering(folder: str, names: Sequence[str]) -> None:
    """Refuse slices, given by file name in order, that would make a wrong volume."""
    if twins := _numbered_alike(names):
        raise InputError(
            f"{folder}: {twins[0]} and {twins[1]} seem to begin two volumes. "
            "Keep each in a folder of its own"
        )
    if gap := _gap_in_numbers(names):
        raise InputError(
            f"{folder}: a slice is missing after {gap}, which would make the volume wrong. "
            "For separate scans, use --no-slices"
        )


def _families(names: Sequence[str]) -> list[list[tuple[int, str]]]:
    """Find each set of names that differ in just one number, as (that number, name)."""
    families = defaultdict(list)
    for name in names:
        for number in re.finditer(r"\d+", name):
            rest = name[: number.start()].lower(), name[number.end() :].lower()
            families[rest].append((int(number[0]), name))
    return list(families.values())


def _numbered_alike(names: Sequence[str]) -> tuple[str, str] | None:
    """Find the first names of two sets that count through the same numbers, as two eyes do."""
    first, *others = sorted(_families(names), key=len, reverse=True) or [[]]
    numbers = {number for number, _ in first}
    for other in others:
        shared = numbers.intersection(number for number, _ in other)
        if len(shared) >= _FEWEST_SHARED_NUMBERS and other[0][1] != first[0][1]:
            return first[0][1], other[0][1]
    return None


def _gap_in_numbers(names: Sequence[str]) -> str | None:
    """Find the name after which a numbering skips, if the names differ in just one number."""
    if len({re.sub(r"\d+", "0", name.lower()) for name in names}) > 1:
        return None
    numbers = np.array([[float(n) for n in re.findall(r"\d+", name)] for name in names])
    steps = np.diff(numbers, axis=0)
    steps = steps[:, steps.any(0)]
    if steps.shape[1] != 1 or steps.max() == steps.min():
        return None
    return names[int(steps.argmax())]
