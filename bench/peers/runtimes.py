"""The peers: a W-Net of lwnet's shape on three runtimes, and our own network on two.

They share our reader, field-of-view crop, enlargement and PNG writer, and keep every core busy
with an image of its own, so a difference in speed lies in the network and its runtime.

    python -m bench.peers.runtimes openvino-int8 FILE... --side-px 512 --passes 1
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from bench.harness import drive_dice, scored_rows
from bench.peers.openvino_models import compile_network, precisions, to_onnx
from jaxvessel.cores import usable_cores
from jaxvessel.engine import runtime
from jaxvessel.errors import require
from jaxvessel.fundus.demo import sample_photograph
from jaxvessel.fundus.frame import Frame, read_frame, resize
from jaxvessel.io import encode_png

Network = Callable[[np.ndarray], np.ndarray]  # uint8 (side, side, 3) to float32 (side, side)
_FLIPS = (-1, 0, 1)  # OpenCV's codes for the second to fourth pass
_VESSEL_SHARE = 0.1
_PRECISIONS = ("f32", "bf16", "int8")
OURS_ON_OPENVINO = "ours-openvino-"  # begins the names of those peers, and a precision ends them


@dataclass
class Peer:
    """A loaded peer. Its functions may be called from `threads` threads at once."""

    prepare: Callable[[Frame], np.ndarray]
    network: Callable[[np.ndarray], np.ndarray]
    threads: int
    threshold: float | None = None
    pads: bool = False  # the network's output is the frame with padding, and not a resized one

    def segment_files(self, paths: Sequence[Path], out_dir: Path) -> None:
        """Write one mask for each photograph, at its size."""
        out_dir.mkdir(parents=True, exist_ok=True)
        if self.threshold is None:
            # Random weights must mark as many pixels as real ones, or writing would cost less.
            frame = read_frame(paths[0])
            first = frame.restore(self.probability(frame))
            self.threshold = float(np.quantile(first[first > 0], 1 - _VESSEL_SHARE))
        threshold = self.threshold

        def segment(number: int, path: Path) -> None:
            frame = read_frame(path)
            mask = frame.restore_mask(self.probability(frame), threshold)
            (out_dir / f"{number}-{path.name}.png").write_bytes(encode_png(mask))

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(segment, range(len(paths)), paths))

    def probability(self, frame: Frame) -> np.ndarray:
        probability = self.network(self.prepare(frame))
        if self.pads:
            return probability[: len(frame.inside), : frame.inside.shape[1]] * frame.inside
        return probability * resize(frame.inside.view(np.uint8), probability.shape)

    def network_rate(self, path: Path, count: int) -> float:
        """Images a second through the network alone."""
        prepared = self.prepare(read_frame(path))
        with ThreadPoolExecutor(self.threads) as pool:
            for images in self.threads, count:  # The first round warms up.
                start = time.perf_counter()
                for _ in pool.map(self.network, [prepared] * images):
                    pass
        return count / (time.perf_counter() - start)


def cpu_peers() -> list[str]:
    """Return the peers that this processor can run."""
    on_openvino = [
        start + name for start in ("openvino-", OURS_ON_OPENVINO) for name in precisions()
    ]
    return ["torch", "onnxruntime", "monai", *on_openvino]


def load_peer(name: str, side_px: int = 512, passes: int = 1, model: str = "default") -> Peer:
    """Load a peer.

    "monai" runs `model` as we do, so it ignores `side_px` and `passes`. Our network on OpenVINO
    pads each frame to `side_px`, which `fitting_side_px` gives.
    """
    runtime.prepare()  # The same allocator settings as ours
    cv2.setNumThreads(0)
    cores = usable_cores()
    if name == "monai":
        return _monai(model, cores)
    if name.startswith(OURS_ON_OPENVINO):
        return _ours_on_openvino(model, side_px, name.removeprefix(OURS_ON_OPENVINO), cores)
    once = _RUNTIMES[name](side_px)

    def network(pixels: np.ndarray) -> np.ndarray:
        flipped = (cv2.flip(once(cv2.flip(pixels, f)), f) for f in _FLIPS[: passes - 1])
        return sum(flipped, once(pixels)) / passes if passes > 1 else once(pixels)

    # OpenVINO computes on threads of its own, which need a second image waiting.
    threads = 2 * cores if name.startswith("openvino") else cores
    return Peer(lambda frame: resize(frame.pixels, (side_px, side_px)), network, threads)


def fitting_side_px(paths: Sequence[Path]) -> int:
    """Return the side of the smallest square in which our network can take each photograph."""
    frames = map(read_frame, {path.resolve() for path in paths})
    return -(max(max(frame.inside.shape) for frame in frames) // -16) * 16


def time_peer(
    name: str, paths: Sequence[Path], side_px: int, passes: int = 1, scored: bool = False
) -> dict[str, Any]:
    """Time a peer, once warm, in a process of its own, so that no runtime's threads slow another.

    Returns the arguments with `files_per_s`, `network_per_s` and `cpu_ms_per_file`, and if
    `scored` with the `dice` on DRIVE.
    """
    options = [f"--side-px={side_px}", f"--passes={passes}", *["--dice"] * scored]
    command = [sys.executable, "-m", "bench.peers.runtimes", name, *options]
    command += map(os.path.abspath, paths)
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def cuda_network_rate(side_px: int = 512, batch: int = 32, batches: int = 30) -> float:
    """Images a second, on the device alone, of the W-Net under torch.compile in bf16."""
    torch = require("torch", "bench")
    torch.backends.cudnn.benchmark = True
    network = _wnet().to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    network = torch.compile(network)
    pixels = torch.randint(256, (batch, side_px, side_px, 3), dtype=torch.uint8, device="cuda")
    with torch.no_grad():
        for count in 3, batches:  # The first round compiles.
            start = time.perf_counter()
            for _ in range(count):
                network(pixels)
            torch.cuda.synchronize()
    return batch * batches / (time.perf_counter() - start)


def _wnet() -> Any:
    require("torch", "bench").set_num_threads(1)
    from bench.peers.wnet import new_wnet

    return new_wnet()


def _torch(side_px: int) -> Network:
    torch = require("torch", "bench")
    network = _wnet().to(memory_format=torch.channels_last)
    return lambda pixels: network(torch.from_numpy(pixels[None]))[0].numpy()


def _example(side_px: int) -> np.ndarray:
    return resize(read_frame(sample_photograph()).pixels, (side_px, side_px))[None]


def _onnxruntime(side_px: int) -> Network:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = require("onnxruntime", "bench")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    graph = to_onnx(_wnet(), _example(side_px))
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"x": pixels[None]})[0][0]


def _openvino(side_px: int, precision: str) -> Network:
    run = compile_network(_wnet(), _example(side_px), precision)
    return lambda pixels: run(pixels[None])[0]


_RUNTIMES: dict[str, Callable[[int], Network]] = {
    "torch": _torch,
    "onnxruntime": _onnxruntime,
    **{f"openvino-{name}": partial(_openvino, precision=name) for name in _PRECISIONS},
}


def _ours_on_openvino(model_name: str, side_px: int, precision: str, cores: int) -> Peer:
    """Its network is the bare layers, with no masks. It borrows our kernel for local contrast."""
    import jax

    from bench.peers.unet_torch import BareLayers
    from jaxvessel.models import load_model
    from jaxvessel_kernels.contrast import local_contrast

    model = load_model(model_name)
    contrast = jax.jit(partial(local_contrast, implementation="numba"))

    def prepare(frame: Frame) -> np.ndarray:
        padding = [(0, side_px - side) for side in frame.inside.shape]
        window = np.pad(frame.pixels, [*padding, (0, 0)]), np.pad(frame.inside, padding)
        return np.array(contrast(*window))[None]

    example = prepare(read_frame(sample_photograph()).at_size((side_px - 16, side_px - 16)))
    run = compile_network(BareLayers(model), example, precision)
    return Peer(prepare, lambda x: run(x)[0, 0], 2 * cores, model.threshold, pads=True)


def _monai(model_name: str, cores: int) -> Peer:
    torch = require("torch", "bench")
    torch.set_num_threads(1)
    infer = require("monai.inferers", "bench").sliding_window_inference
    from bench.peers.unet_torch import TorchUNet
    from jaxvessel.engine.grid import lay_grid
    from jaxvessel.models import load_model
    from jaxvessel.models.networks import load_network

    model = load_model(model_name)
    unet, tiling = TorchUNet(model), load_network(model).tiling

    def prepare(frame: Frame) -> np.ndarray:
        frame = frame.at_size(model.preprocessing["diameter_px"])
        return np.dstack([frame.pixels, frame.inside])

    def network(pixels: np.ndarray) -> np.ndarray:
        window, _ = lay_grid(pixels.shape[:2], tiling)  # The same windows as ours
        batch = torch.from_numpy(pixels[None]).permute(0, 3, 1, 2).float()
        return infer(batch, window, 1, unet)[0, 0].numpy()

    return Peer(prepare, network, cores, model.threshold)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one peer and print the result as JSON.")
    ours = ["monai", *(OURS_ON_OPENVINO + name for name in _PRECISIONS)]
    parser.add_argument("peer", choices=[*_RUNTIMES, *ours, "cuda"])
    parser.add_argument("files", nargs="*", type=Path, help="photographs; not needed for cuda")
    parser.add_argument("--side-px", type=int, default=512)
    parser.add_argument("--passes", type=int, choices=[1, 4], default=1)
    parser.add_argument("--model", default="default", help="for the peers that run our network")
    parser.add_argument("--dice", action="store_true", help="also score DRIVE's test rows")
    args = parser.parse_intermixed_args()
    result = {"peer": args.peer, "side_px": args.side_px, "passes": args.passes}
    if args.peer == "cuda":
        result["network_per_s"] = cuda_network_rate(args.side_px) / args.passes
    elif not args.files:
        parser.error("give some photographs")
    else:
        if args.peer.startswith(OURS_ON_OPENVINO):
            scored = [row.image for row in scored_rows("DRIVE")] if args.dice else []
            result["side_px"] = args.side_px = fitting_side_px(args.files + scored)
        peer = load_peer(args.peer, args.side_px, args.passes, args.model)
        with tempfile.TemporaryDirectory() as folder:
            # OpenVINO can deadlock if several threads make its first call at once.
            peer.segment_files(args.files[:1], Path(folder, "first"))
            peer.segment_files(args.files[: peer.threads], Path(folder, "warm"))
            start, cpu_start = time.perf_counter(), time.process_time()
            peer.segment_files(args.files, Path(folder, "timed"))
            result["files_per_s"] = len(args.files) / (time.perf_counter() - start)
            result["cpu_ms_per_file"] = 1000 * (time.process_time() - cpu_start) / len(args.files)
        result["network_per_s"] = peer.network_rate(args.files[0], len(args.files))
        if args.dice and peer.threshold:
            result["dice"] = drive_dice(peer.probability, peer.threshold)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
