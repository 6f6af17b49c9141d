"""Reads which eye a table's cell names, however it is spelt."""

import re
import unicodedata
from collections.abc import Mapping

from jaxvessel.errors import InputError
from jaxvessel.io.tables import cell

# The columns of a list that may name the eye. The first outranks the others.
SIDE_COLUMNS = ("laterality", "image_laterality", "eye", "side", "eye_side")
_WORDS = {
    "L": "l le lt os left lefteye sinister sin links linkes gauche og izquierdo izquierda oi "
    "sinistro esquerdo oe 左 左眼",
    "R": "r re rt od right righteye dexter dex rechts rechtes droit droite derecho derecha "
    "destro direito 右 右眼",
}
_SIDES = {word: side for side, words in _WORDS.items() for word in words.split()}
_FILLERS = {"eye", "oculus", "auge", "oeil", "œil", "ojo", "occhio", "olho", "fundus"}
_NO_SIDE = {"", "na", "nan", "null", "none", "unknown", "u", "ou", "both", "b"}


def parse_side(text: str) -> str | None:
    """Return "L" or "R" for the usual ways to write an eye's side, and None for any other text.

    Numbers give None, because studies code the two eyes either way round.

    >>> [parse_side(text) for text in ("left", "O.D.", "Right eye (OD)", "both", "1")]
    ['L', 'R', 'R', None, None]
    """
    words = _words(text)
    sides = {_SIDES.get(word) for word in words}
    return _SIDES.get("".join(words)) or (sides.pop() if len(sides) == 1 else None)


def states_no_side(text: str) -> bool:
    """Say whether a cell is empty, or holds a word such as "n/a" or "unknown"."""
    return "".join(_words(text)) in _NO_SIDE


def listed_side(cells: Mapping[str, str]) -> str | None:
    """Return "L" or "R" from a row's `laterality` column, or else from one such as `eye`.

    >>> listed_side({"Eye": "OS"}), listed_side({"laterality": "n/a"})
    ('L', None)

    Raises:
        InputError: The `laterality` cell says something that is no side.
    """
    row = dict(cells)
    typed, *others = (cell(row, column) for column in SIDE_COLUMNS)
    if not (parse_side(typed) or states_no_side(typed)):
        raise InputError(f"{typed!r} is not L or R")
    # The others may hold something else, such as an identifier, so what is no side is passed over.
    return next(filter(None, map(parse_side, [typed, *others])), None)


def _words(text: str) -> list[str]:
    plain = re.sub(r"[./]", "", unicodedata.normalize("NFKC", text).casefold())
    return [word for word in re.findall(r"[^\W_]+", plain) if word not in _FILLERS]
