"""The arguments of a job script, as `ray submit` delivers them."""

import re
import sys
from collections.abc import Sequence

from jaxvessel.archive import storage

_PATH = r"/|[a-z0-9]+://"
_OPTION = r"--[a-z0-9]|-[oh]$"


def job_arguments(words: Sequence[str]) -> list[str]:
    """Turn a job script's `IN... OUT [OPTION...]` into a command's arguments.

    `ray submit` passes its arguments through a shell unquoted, so a path arrives split at its
    spaces. Paths on a cluster are absolute or URLs, which tells a new one from a loose piece.
    """
    groups: list[list[str]] = []
    for word in words:
        continues = groups and re.match(rf"(--[a-z-]+=)?({_PATH})", groups[-1][0])
        if continues and not re.match(f"{_PATH}|{_OPTION}", word):
            groups[-1].append(word)
        else:
            groups.append([word])
    joined = [" ".join(pieces) for pieces in groups]
    paths = next((n for n, word in enumerate(joined) if re.match(_OPTION, word)), len(joined))
    if paths and not any(re.match(r"-o$|--out(=|$)", word) for word in joined):
        _check_out(groups[paths - 1])
        if paths >= 2:  # a lone path is an input, and the command will ask for OUT
            joined.insert(paths - 1, "--out")
    return joined if "--ray" in {w.partition("=")[0] for w in joined} else [*joined, "--ray=auto"]


def _check_out(pieces: list[str]) -> None:
    """Exit if OUT seems relative. `/site1 /site2 results` must not write in "/site2 results"."""
    for count in range(1, len(pieces)):
        if storage.exists(start := " ".join(pieces[:count])):
            sys.exit(
                f"jaxvessel: {start} exists, and {' '.join(pieces[count:])!r} follows it. Give OUT "
                "as an absolute path or a URL, and quote it twice if it has spaces."
            )
