"""Turns a trained U-Net into 8-bit integers, from what it computes on some training pictures."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxvessel.engine import runtime
from jaxvessel.models import Backend, Model
from jaxvessel.models.integer_unet import INPUT_LEVELS, PARTS, IntegerUNet
from jaxvessel.models.networks import load_network
from jaxvessel.models.unet import UNet
from jaxvessel.models.unet_layout import Step, halved_masks
from jaxvessel.training.rounding import round_weights, weight_steps
from jaxvessel_kernels import contrast
from jaxvessel_kernels.integer import layout

_MOST_PX = 2**24  # in all the windows together
_PATCHES = 2**15  # of a layer's input, from which its covariance is estimated

# A channel's 255 levels span its range in the examples times a headroom. Coarse scales on the way
# down get more: rounding costs little there, and other cameras drive them furthest.
_HEADROOM, _COARSE_HEADROOM, _COARSE_HALVINGS = 1.1, 1.6, 3
_DECODER_HEADROOMS = (1.1, 0.75, 0.5, 0.35)  # tried in turn
_LEAST_RANGE = 1 / 8  # of the layer's median, for channels that the examples left almost silent
_LEAST_SLOPE = 10  # keeps a class with hardly any uncertain pixels from being shifted
_FEW_PX = 30  # and one that the examples hardly show from seeming harmed
_MOST_ERROR = 0.03
_log = logging.getLogger(__name__)

Example = tuple[np.ndarray, np.ndarray]


def calibrate(
    model: Model,
    examples: Iterable[Example],
    leeway: ArrayLike = 1,
    *,
    extras: Iterable[Example] = (),
) -> Model:
    """Return the model with a `calibration`, with which a CPU runs it in int8.

    The float weights stay as they are. Only a 2D U-Net whose widths are multiples of 16 can be
    calibrated. Any other model is returned with no calibration, and so is one in which any
    class's probabilities on the examples would change by more than 3% of their sum.

    Args:
        model: A trained model.
        examples: Some training pictures (height, width, channels) of any sizes, as the engine
            will be given them, each with its bool mask (height, width).
        leeway: How many times that change is allowed, for all classes or for each.
        extras: Unusual pictures that the ranges must also cover, but on which no change is judged.

    Example:
        >>> from jaxvessel.models import load_model
        >>> import skimage.data
        >>> picture = skimage.data.retina()[::4, ::4]
        >>> model = calibrate(load_model("default"), [(picture, picture[..., 0] > 30)])
        >>> model.calibration["stem.kernel"].dtype
        dtype('int8')
    """
    plain = replace(model, calibration={})
    network = load_network(plain) if model.architecture.get("name") == "unet" else None
    examples = list(examples)
    trials = _windows(examples, network) if network and network.layout.kernels_fit else []
    if not (network and trials):
        return plain
    windows = _windows([*examples, *extras], network)
    trials = trials[: math.ceil(len(windows) / 2)]
    runtime.prepare()
    try:
        device = jax.devices("cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS names only an accelerator
        device = jax.devices()[0]
    backend = Backend(device.platform, plain=runtime.plain_xla())
    with jax.default_device(device):
        seen = _observe(network, windows, backend)
        calibration, error = _search(network, seen, trials, backend, leeway)
    if error <= _MOST_ERROR:
        _log.info("Calibrated to int8, which changes its output by %.1f%%", 100 * error)
        return model.with_calibration(calibration)
    _log.warning("This model will run in float32: int8 changes its output by %.1f%%", 100 * error)
    return plain


def _search(
    network: UNet,
    seen: dict[str, "_Seen"],
    trials: list[Example],
    backend: Backend,
    leeway: ArrayLike,
) -> tuple[dict[str, np.ndarray], float]:
    """Return the best calibration, and its worst class's errors in probability over their sum.

    On the way up, the largest activations lie where the network is already sure. Clipping them
    leaves finer levels for where it is not, so the ranges there shrink for as long as that helps.
    """
    expected = _predict(network, backend, trials)
    best: tuple[dict[str, np.ndarray], float] = {}, math.inf
    for headroom in _DECODER_HEADROOMS:
        calibration = _quantise(network, seen, headroom)
        found = _predict(
            IntegerUNet.of(network.layout, calibration), replace(backend, dtype="int8"), trials
        )
        # Shift each class's logits so that it covers the same area as in float32.
        slope = found * (1 - found)
        shift = ((expected - found).sum(0) / (slope.sum(0) + _LEAST_SLOPE)).clip(-0.5, 0.5)
        levels = np.resize(shift, len(calibration["head.bias"])) * layout.LEVELS_PER_LOGIT
        calibration["head.bias"] += np.round(levels / calibration["head.scale"]).astype(np.int32)
        errors = abs(found + slope * shift - expected).sum(0) / (expected.sum(0) + _FEW_PX)
        error = np.divide(errors, leeway).max()
        if not error < 0.97 * best[1]:
            break
        best = calibration, float(error)
    return best


def _predict(network: Any, backend: Backend, windows: list[Example]) -> np.ndarray:
    """Return (pixels, classes), the probabilities at every third pixel inside the windows."""
    maps = (np.asarray(_run(backend, network, *window)) for window in windows)
    return np.concatenate(
        [m[inside][::3] for m, (_, inside) in zip(maps, windows, strict=True)], dtype=float
    )


@partial(jax.jit, static_argnums=0)
def _run(backend: Backend, network: Any, *window: jax.Array) -> jax.Array:
    return network.predict(*window, backend)


def _windows(examples: list[Example], network: UNet) -> list[Example]:
    """Cut the examples into windows of one shape, and choose among those with anything inside."""
    largest = np.max([inside.shape for _, inside in examples] or [(1, 1)], 0)
    shape = (
        -(np.minimum(largest, min(network.tiling.windows_px)) // -network.layout.step_px)
        * network.layout.step_px
    )
    places = []
    for image, inside in examples:
        starts = [
            np.linspace(0, max(0, side - px), math.ceil(side / px)).astype(int)
            for side, px in zip(inside.shape, shape, strict=True)
        ]
        boxes = [np.s_[y : y + shape[0], x : x + shape[1]] for y in starts[0] for x in starts[1]]
        places += [(image[box], inside[box]) for box in boxes if inside[box].any()]
    windows, most = [], max(1, _MOST_PX // shape.prod())
    for index in np.random.default_rng(0).permutation(len(places))[:most]:
        image, inside = places[index]
        padding = [(0, short) for short in shape - inside.shape]
        windows.append((np.pad(image, [*padding, (0, 0)]), np.pad(inside, padding)))
    return windows


@dataclass
class _Seen:
    """What a step was seen to do: the range of its outputs, and a sample of its inputs."""

    reach: Any = 0.0  # (outputs,)
    count: int = 0
    total: Any = 0.0  # (inputs,), where the inputs are (taps down, taps across, channels)
    products: Any = 0.0  # (inputs, inputs)


def _observe(network: UNet, windows: list[Example], backend: Backend) -> dict[str, _Seen]:
    """Run the float network. The key "input" stands for the normalised window."""
    steps, kernels = network.layout.integer_steps, network.kernels_for(backend)

    @jax.jit
    def run(network: UNet, image: jax.Array, inside: jax.Array) -> Any:
        x = network.normalise(image, inside, kernels)
        masks = halved_masks(inside, max(step.halvings for step in steps))
        return {"input": x} | network.activations(x, inside, kernels), masks

    names = ["input", *(step.name for step in steps)]
    seen, random = {name: _Seen() for name in names}, np.random.default_rng(0)
    for window in windows:
        outputs, masks = jax.device_get(run(network, *window))
        for before, step in zip(names, steps, strict=False):
            seen[before].reach = np.maximum(seen[before].reach, _reach(outputs[before]))
            mask = masks[step.halvings + (step.kind == "up")]
            patches = _patches(outputs[before], mask, step, _PATCHES // len(windows), random)
            record = seen[step.name]
            record.count += len(patches)
            record.total += patches.sum(0, np.float64)
            record.products += (patches.T @ patches).astype(np.float64)
    return seen


def _reach(x: np.ndarray) -> np.ndarray:
    """Return for each channel a magnitude that only a few columns of a window pass."""
    peaks = np.maximum(x.max(0), -x.min(0))
    return np.sort(peaks, 0)[-min(8, 1 + len(peaks) // 24)]


def _patches(x: np.ndarray, mask: np.ndarray, step: Step, count: int, random: Any) -> np.ndarray:
    """Draw (count, inputs) of what the step reads for a pixel inside its mask."""
    taps, stride, padding, _ = layout.KINDS[step.kind]
    taps, stride = (taps, stride) if stride else (1, 1)
    inside = np.flatnonzero(mask)
    rows, columns = np.divmod(random.permutation(inside)[:count], mask.shape[1])
    x = np.pad(x, [*2 * [(padding, padding)], (0, 0)])
    views = np.lib.stride_tricks.sliding_window_view(x, (taps, taps, x.shape[-1]))
    return views[stride * rows, stride * columns].reshape(len(rows), -1)


def _quantise(
    network: UNet, seen: dict[str, _Seen], decoder_headroom: float
) -> dict[str, np.ndarray]:
    """Return the calibration. A channel's *unit* is the value that one of its levels stands for."""
    reach = seen["input"].reach
    levels = (
        np.full(len(reach), contrast.LEVELS_PER_UNIT)
        if network.layout.local_contrast
        else 127 / np.where(reach > 0, _HEADROOM * reach, 1)
    )
    calibration = {INPUT_LEVELS: levels.astype(np.float32)}
    units, before = {"input": 1 / levels}, "input"
    for step in network.layout.integer_steps:
        kernel, bias = _float_layer(network, step)
        if step.kind == "head":
            unit = np.full(len(bias), 1 / layout.LEVELS_PER_LOGIT)
            bias = bias + unit * (layout.LOGIT_LEVELS // 2)
        else:
            reach = seen[step.name].reach.astype(float)
            least = _LEAST_RANGE * (np.median(reach) or reach.max() or 1)
            headroom = _COARSE_HEADROOM if step.halvings >= _COARSE_HALVINGS else _HEADROOM
            if step.name.startswith(("ups", "decoders")):
                headroom = decoder_headroom
            unit = headroom * np.maximum(reach, least) / 255
        kernel, shortcut = kernel * units[before][:, None], units.get(step.shortcut or "", 0)
        if step.kind != "head":  # whatever the input, an output must fit 32 bits before its clip
            unit = np.maximum(
                unit, (255 * (abs(kernel).sum((0, 1, 2)) + shortcut) + abs(bias)) / 2**27
            )
        gain = shortcut / unit if step.shortcut else None
        arrays = _quantise_layer(
            step, kernel / unit, bias / unit, gain, seen[step.name], units[before]
        )
        calibration |= {f"{step.name}.{part}": a for part, a in zip(PARTS, arrays, strict=True)}
        units[step.name], before = unit, step.name
    return calibration


def _float_layer(network: UNet, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """Return a step's float kernel and bias, with the head's as a 1x1 convolution."""
    layer = network.layer(step.name)
    kernel, bias = np.asarray(layer.kernel.get_value()), np.asarray(layer.bias.get_value())
    if step.kind == "head":
        kernel = np.moveaxis(kernel, 2, 0).reshape(1, 1, kernel.shape[2], -1)
        bias = np.resize(bias, kernel.shape[-1])
    return kernel, bias


def _quantise_layer(
    step: Step,
    kernel: np.ndarray,
    bias: np.ndarray,
    gain: np.ndarray | None,
    seen: _Seen,
    input_unit: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return `PARTS` from a kernel, a bias and a shortcut's gain that map levels to levels."""
    groups, outputs = layout.groups(step.kind, kernel.shape[2]), len(bias)
    scale = weight_steps(kernel.reshape(-1, outputs), groups, bias)
    whole_gain = np.zeros(outputs)
    if gain is not None:
        # A slightly coarser step makes the gain a whole number.
        whole_gain = np.floor(gain / scale).clip(0, 2**18)
        scale = np.where(whole_gain >= 4, gain / np.maximum(whole_gain, 1), scale)
        whole_gain = np.round(gain / scale)
    unit = np.resize(input_unit, len(seen.total))
    mean = seen.total / seen.count / unit
    covariance = seen.products / seen.count / np.outer(unit, unit) - np.outer(mean, mean)
    # Each tap of `up` is a layer of its own, on the same inputs.
    weights = (kernel / scale).reshape(-1, len(mean), outputs)
    groups = groups.reshape(len(weights), -1)
    rounded = np.stack(
        [round_weights(*pair, covariance) for pair in zip(weights, groups, strict=True)]
    )
    bias = (bias + 0.5) / scale + mean @ (weights - rounded).mean(0)  # the kernels round down
    if layout.KINDS[step.kind].depth == layout.QUAD:
        bias -= layout.ZERO_LEVEL * rounded.sum((0, 1))
    return (
        rounded.reshape(kernel.shape),
        np.round(bias).astype(np.int32),
        whole_gain.astype(np.int32),
        scale.astype(np.float32),
    )
