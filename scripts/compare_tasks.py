#!/usr/bin/env python3
"""Scores an export with lm-evaluation-harness, and compares each log-likelihood and accuracy with ours.

    cargo run --example export -- --model runs/books --out exported
    cargo run --example evaluate -- --model exported --task piqa=valid.jsonl --log-likelihoods ours.jsonl
    scripts/compare_tasks.py exported ours.jsonl piqa=valid.jsonl

Each task has its name in the harness: hellaswag, piqa, arc_easy, winogrande or lambada_openai. Its file
holds JSON lines with the fields that the task has on the Hugging Face hub. It needs lm-eval 0.4.13.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from lm_eval import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

VERDICTS = {"acc": "is_right", "acc_norm": "is_right_normalised"}


def harness_results(model: HFLM, name: str, file: str) -> dict[str, Any]:
    manager, files = TaskManager(), dict.fromkeys(["train", "validation", "test"], file)
    local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    config = load_yaml(manager.task_index[name].yaml_path, resolve_func=True) | local
    results: dict[str, Any] = evaluate(model, manager.load([config]), bootstrap_iters=2)
    return results


def agrees(name: str, ours: list[dict[str, Any]], results: dict[str, Any], tolerance: float) -> bool:
    theirs = sorted(results["samples"][name], key=lambda sample: sample["doc_id"])
    gap, differing = 0.0, 0
    for answer, sample in zip(ours, theirs, strict=True):
        pairs = zip(answer["log_likelihoods"], sample["filtered_resps"], strict=True)
        gap = max(gap, *(abs(own - other[0]) for own, other in pairs))
        differing += any(answer[own] != sample[other] for other, own in VERDICTS.items() if other in sample)
    figures = results["results"][name]
    scores = [
        f"{metric} {figures[f'{metric},none']:.1%} ± {100 * figures[f'{metric}_stderr,none']:.1f}"
        for metric in VERDICTS
        if f"{metric},none" in figures
    ]
    is_close = gap <= tolerance and differing == 0
    print(f"{'ok  ' if is_close else 'FAIL'} {name}: {', '.join(scores)}; off by {gap:.1e}, and {differing} verdicts")
    return is_close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", help="a folder that transformers loads")
    parser.add_argument("ours", type=Path, help="what the evaluate example's --log-likelihoods wrote")
    parser.add_argument("tasks", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tolerance", type=float, default=1e-2, help="in nats; default: %(default)s")
    options = parser.parse_args()

    model = HFLM(options.export, device=options.device, dtype="float32", batch_size=8)
    answers = [json.loads(line) for line in options.ours.read_text().splitlines()]
    verdicts = []
    for name, file in (task.split("=", 1) for task in options.tasks):
        ours = [answer for answer in answers if answer["task"] == name]
        verdicts.append(agrees(name, ours, harness_results(model, name, file), options.tolerance))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
