#!/usr/bin/env python3
"""Checks with TensorBoard's own reader that a run's event files say what its metrics.jsonl does.

    pip install tensorboard
    scripts/check_events.py runs/rwkv7-1
"""

import argparse
import json
import math
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def differences(run: Path) -> list[str]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    tags = sorted({tag for line in lines for tag in line} - {"step", "skipped"})
    if not tags or tags != sorted(events.Tags()["scalars"]):
        return [f"the tags are {events.Tags()['scalars']}, not {tags}"]
    found = []
    for tag in tags:
        want = [(line["step"], line[tag]) for line in lines if tag in line]
        got = [(event.step, event.value) for event in events.Scalars(tag)]
        print(f"{tag}: {len(got)} points")
        if [step for step, _ in got] != [step for step, _ in want]:
            found.append(f"{tag} has other steps than metrics.jsonl")
            continue
        for (step, value), (_, wanted) in zip(got, want):
            if math.isfinite(value) if wanted is None else not math.isclose(value, wanted, rel_tol=1e-6):
                found.append(f"{tag} is {value} at step {step}, not {wanted}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the folder that was pretrain's --out")
    sys.exit("\n".join(differences(parser.parse_args().run)) or None)


if __name__ == "__main__":
    main()
