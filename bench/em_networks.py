"""Train the EM pixel networks on train splits. Needs a GPU to be quick.

    python -m bench.em_networks OUT

`fibsem` sees all of fibsem_medulla/train.h5, and `fibsem-0` and `fibsem-1` each leave out one
half, on which they give the policy its probabilities. `sstem` sees sstem_vnc/pixeltrain.h5, whose
licence keeps it from being shipped.
"""

import argparse
import os
import time
from pathlib import Path

from jaxvessel.em.network import Recipe, fit_network
from jaxvessel.em.volume import open_volume
from jaxvessel.models import save_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=Recipe.steps)
    args = parser.parse_args()
    data = Path(os.environ["JAXVESSEL_DATA"]) / "em"
    cubes = Recipe(axes=3, steps=args.steps, isotropic=True)
    for name, path, recipe, leave_out in [
        ("fibsem", "fibsem_medulla/train.h5", cubes, None),
        ("fibsem-0", "fibsem_medulla/train.h5", cubes, 0),
        ("fibsem-1", "fibsem_medulla/train.h5", cubes, 1),
        ("sstem", "sstem_vnc/pixeltrain.h5", Recipe(axes=2, steps=args.steps), None),
    ]:
        start = time.perf_counter()
        with open_volume(data / path) as volume:
            network = fit_network([volume], recipe, leave_out=leave_out)
        save_model(network, args.out / f"{name}.safetensors")
        print(f"{name}: {time.perf_counter() - start:.0f} s with compilation", flush=True)


if __name__ == "__main__":
    main()
