"""`jaxvessel evaluate`."""

import argparse
from pathlib import Path
from typing import Any

from jaxvessel.cli.command import add_command
from jaxvessel.errors import UsageError
from jaxvessel.files import local_path

_OPTIONS = (
    *("results", "observer", "datasets", "split"),
    *("threshold", "erode_px", "by_width", "precision"),
)


def add_parser(commands: Any) -> None:
    """Add `evaluate` and its options to the commands."""
    summary = "score a model, an output folder or a second observer against labels"
    parser = add_command(commands, "evaluate", summary, run)
    add = parser.add_argument
    add(
        "index",
        metavar="INDEX",
        help="a CSV or Excel table of photographs and their labels, or choroid tracings",
    )
    add("-o", "--out", metavar="FOLDER", help="write images.csv, pooled.csv and means.csv here")
    add = parser.add_argument_group("what to score").add_mutually_exclusive_group().add_argument
    add("--model", metavar="NAME|FILE", help="a shipped model or a model file (default: default)")
    add("--results", metavar="FOLDER", help="an output folder, or a folder of masks")
    add("--observer", action="store_true", help="the second observer: the vessels2 column")
    add = parser.add_argument_group("how").add_argument
    add(
        "--dataset",
        dest="datasets",
        action="append",
        default=[],
        metavar="NAME",
        help="only this dataset; may be repeated",
    )
    add(
        "--split",
        metavar="NAME",
        help="test (the default) or validation, without photographs that the model was trained on; "
        "or train or all, with them",
    )
    add("--precision", metavar="NAME", help="int8, float32 or bfloat16, as for `segment`")
    add(
        "--threshold",
        type=probability_or_rule,
        metavar="P",
        help="a probability, or best-dice or best-accuracy, which are chosen on the train rows",
    )
    add(
        "--erode-px",
        type=int,
        default=0,
        metavar="N",
        help="leave out this margin of the field of view; 13 suits 27x27 patches",
    )
    add("--by-width", action="store_true", help="also score capillaries and thick vessels apart")
    add("--group-by", metavar="COLUMN|LIST.csv", help="also pool by group, such as by diagnosis")
    add("--errors", action="store_true", help="draw false positives red and misses blue; needs -o")
    add("--mean", action="store_true", help="print means over photographs, not pooled scores")


def probability_or_rule(text: str) -> float | str:
    """Parse --threshold: a number, or a rule such as best-dice."""
    return text if text.startswith("best") else float(text)


def run(args: argparse.Namespace) -> int:
    """Print the scores, and return 1 if any input could not be scored."""
    if args.errors and not args.out:
        raise UsageError("--errors needs -o FOLDER")
    local_path(args.out or "")
    if args.results:
        from jaxvessel.choroid.evaluate import evaluate_tracings, holds_choroids

        if holds_choroids(args.results):
            agreement = evaluate_tracings(args.index, args.results, args.split)
            print(agreement.table())
            if args.out:
                agreement.save(args.out)
            return 1 if agreement.failures else 0
    from jaxvessel.fundus.evaluate import evaluate

    evaluation = evaluate(
        args.index,
        args.model,
        **{name: getattr(args, name) for name in _OPTIONS},
        group_by=args.group_by,
        errors=Path(args.out, "errors") if args.errors else None,
        progress=True,
    )
    print(evaluation.table(mean=args.mean))
    if args.out:
        evaluation.save(args.out)
    return 1 if evaluation.failures else 0
