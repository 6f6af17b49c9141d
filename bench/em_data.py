"""What the EM benchmarks share: the labelled volumes, and timing."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy import ndimage

from jaxvessel.em.volume import ROLES

AXES = {"fibsem_gala": 3, "sstem_vnc": 2, "fibsem_medulla": 3}


def data_path(name: str, split: str) -> Path:
    if "JAXVESSEL_DATA" not in os.environ:
        sys.exit("Set JAXVESSEL_DATA to the folder that holds em/.")
    return Path(os.environ["JAXVESSEL_DATA"], "em", name, f"{split}.h5")


def load(name: str, split: str) -> dict[str, np.ndarray]:
    """A volume's arrays. fibsem_medulla has no probabilities, so it gets crude filtered ones."""
    with h5py.File(data_path(name, split)) as file:
        arrays = {role: file[role][...] for role in ROLES if role in file}
    if name == "fibsem_medulla":
        grey = ndimage.gaussian_filter(arrays["raw"].astype(np.float32), 1)
        arrays["boundary"] = 1 - grey / 255
        arrays["mito"] = np.clip(0.5 + (100 - ndimage.grey_closing(grey, 5)) / 20, 0, 1)
    return arrays


def without(arrays: dict[str, np.ndarray], *roles: str) -> dict[str, np.ndarray]:
    return {role: array for role, array in arrays.items() if role not in roles}


def cpu_seconds(function: Callable[..., Any], *args: Any, runs: int = 5) -> float:
    """The least CPU time, over all threads, of several calls. The first of them may compile."""
    times = []
    for _ in range(runs):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times)
