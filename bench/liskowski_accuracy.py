"""Trains and scores variants of Liskowski and Krawiec's networks, beside the paper's results.

Each row is written to OUT as soon as it is done, and a row that is there is not run again, so
several processes can share one folder. The table of all that the folder holds is printed last.
"""

import argparse
import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

from jaxvessel.errors import InputError, UsageError
from jaxvessel.fundus.liskowski.variants import SCHEDULES, VARIANTS

# The paper's AUC and accuracy on DRIVE (Tables III and VI, eroded field).
ROWS = {
    "plain": (0.9683, 0.9479),
    "gcn": (0.9708, 0.9487),
    "zca": (0.9719, 0.9485),
    "augment": (0.9663, 0.9466),
    "balanced": (0.9738, 0.9230),
    "no-pool": (0.9720, 0.9495),
    "balanced-sp3": (0.9787, 0.9507),
    "no-pool-sp3": (0.9771, 0.9519),
    "balanced-sp5": (0.9788, 0.9530),
    "no-pool-sp5": (0.9790, 0.9535),
    "balanced-sp7": (0.9729, 0.9503),
    "no-pool-sp7": (0.9747, 0.9518),
    "portable": (0.9788, 0.9530),
}


def run(name: str, args: argparse.Namespace) -> None:
    import jax

    from jaxvessel.fundus.index import read_index
    from jaxvessel.fundus.liskowski import protocols
    from jaxvessel.fundus.liskowski.train import train_variant
    from jaxvessel.models import load_model, save_model
    from jaxvessel.models.file import replace_file

    rows = read_index(args.index)
    if args.leave_one_out:
        folds = list(protocols.leave_one_out(rows, args.leave_one_out))
        stems = [f"{args.leave_one_out}-without-{held.image.name}" for _, (held,) in folds]
    else:
        folds = [protocols.split_fold(rows, args.train_on, args.test_on or args.train_on)]
        stems = ["+".join(args.train_on)]
    schedule = SCHEDULES[args.schedule]
    changes = {
        "steps": args.steps or schedule.steps or VARIANTS[name].steps,
        "batch_size": args.batch_size or schedule.batch_size,
    }

    for stem, (fitted, held) in zip(stems, folds, strict=True):
        stem = f"{name}.{args.schedule}-{changes['steps']}x{changes['batch_size']}.{stem}"
        model_path = args.out / f"{stem}.safetensors"
        for dataset in dict.fromkeys(row.dataset for row in held):
            path, started = args.out / f"{stem}.{dataset}.json", time.monotonic()
            if path.exists():
                continue
            if not model_path.exists():
                options = {"schedule": args.schedule, "progress": False, **changes}
                save_model(train_variant(fitted, VARIANTS[name], **options), model_path)
            model, trained = load_model(model_path), time.monotonic()
            scored = [row for row in held if row.dataset == dataset]
            record = {
                "variant": name,
                "protocol": "leave-one-out" if args.leave_one_out else "+".join(args.train_on),
                "tested_on": dataset,
                "images": [row.image.name for row in scored],
                "threshold": model.threshold,
                "scores": protocols.score(model, scored),
                "wall_s": {"train": trained - started, "score": time.monotonic() - trained},
                "device": jax.devices()[0].device_kind,
                **{key: model.about[key] for key in ("schedule", "history")},
            }
            replace_file(path, json.dumps(record, indent=1).encode())
            print(path.name, record["wall_s"], record["scores"], file=sys.stderr, flush=True)


def table(folder: Path) -> str:
    from jaxvessel.fundus.liskowski.protocols import over_folds

    groups: dict[tuple[str, str, str], list[Any]] = {}
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_bytes())
        data = f"{record['protocol']}, {record['tested_on']}"
        budget = "{name}, {steps:,} x {batch_size}".format(**record["schedule"])
        groups.setdefault((record["variant"], data, budget), []).append(record)
    done = {key[:2] for key in groups}
    groups |= {(n, "DRIVE, DRIVE", "not run"): [] for n in ROWS if (n, "DRIVE, DRIVE") not in done}

    columns = ["accuracy", "best_accuracy", "kappa", "sensitivity", "specificity"]
    lines = [
        "| Variant | Trained, tested | Steps x batch | AUC | Paper's AUC | Acc | Acc* | Kappa "
        "| Se | Sp | Paper's Acc | Whole-field AUC |",
        "|---" * 12 + "|",
    ]
    for key in sorted(groups, key=lambda key: (key[1], list(VARIANTS).index(key[0]))):
        (name, data, budget), records = key, groups[key]
        regions = records[0]["scores"] if records else {}
        means = {region: over_folds([r["scores"][region] for r in records]) for region in regions}
        main = means.get("eroded") or means.get("fine", {})
        auc, accuracy = ROWS[name] if name in ROWS and data == "DRIVE, DRIVE" else (None, None)
        values = [main.get("auc"), auc, *map(main.get, columns), accuracy]
        values.append(means.get("field", {}).get("auc"))
        cells = ["" if value is None else f"{value:.4f}" for value in values]
        if "auc_margin" in main:
            cells[0] += f" ± {main['auc_margin']:.4f} ({len(records)} folds)"
        lines.append("| " + " | ".join([name, data, budget, *cells]) + " |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("variants", nargs="*", metavar="VARIANT", help=f"all, or any of {', '.join(VARIANTS)}")
    add("--index", default=Path(os.environ.get("JAXVESSEL_DATA", "data")) / "fundus/index.csv")
    add("-o", "--out", type=Path, required=True, help="the folder for scores and models")
    add("--train-on", nargs="+", default=["DRIVE"], metavar="DATASET")
    add("--test-on", nargs="+", metavar="DATASET", help="default: those trained on")
    add("--leave-one-out", metavar="DATASET", help="in place of --train-on and --test-on")
    add("--schedule", choices=SCHEDULES, default="short")
    add("--steps", type=int, help="default: each row's own")
    add("--batch-size", type=int)
    args = parser.parse_args()
    names = list(ROWS) if args.variants == ["all"] else args.variants
    if unknown := set(names) - set(VARIANTS):
        parser.error(f"there is no variant {', '.join(sorted(unknown))}")
    logging.basicConfig(format="%(asctime)s %(process)d %(message)s")
    logging.getLogger("jaxvessel").setLevel(logging.INFO)
    try:
        for name in names:
            run(name, args)
    except (InputError, UsageError) as error:
        sys.exit(str(error))
    print(table(args.out))


if __name__ == "__main__":
    main()
