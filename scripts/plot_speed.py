#!/usr/bin/env python3
"""Draws docs/performance.svg from the first table of speed-ups in docs/performance.md. Needs matplotlib."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"


def read_table() -> list[dict[str, str]]:
    lines = dropwhile(lambda line: "| Speed-up |" not in line, (DOCS / "performance.md").read_text().splitlines())
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines))
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_table()[::-1]
    # Text stays text, and the file is the same on every run.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    speed_ups = [float(row["Speed-up"].rstrip("×")) for row in rows]
    bars = axes.barh([f"{row['Case']} against {row['Peer']}" for row in rows], speed_ups, color="#c8552d")
    axes.bar_label(bars, [row["Speed-up"] for row in rows], padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xlabel("The peer's GPU time over ours, forward and backward")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
