#!/usr/bin/env python3
"""Draws docs/performance.svg from the table of peers in docs/performance.md. Needs matplotlib."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent.parent / "docs"


def read_table() -> list[dict[str, str]]:
    lines = dropwhile(lambda line: "| Its forward |" not in line, (DOCS / "performance.md").read_text().splitlines())
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines))
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_table()
    # Text stays text, and the file is the same on every run.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, all_axes = plt.subplots(2, len(rows) // 2, figsize=(10, 4), layout="constrained")
    for axes, row in zip(all_axes.flat, rows, strict=True):
        times = [row["Forward + backward"], row["Its forward + backward"]]
        names = ["ours", row["Peer"]]
        axes.bar_label(axes.bar(names, [float(time) for time in times], color=["#c8552d", "#999999"]), times)
        axes.set(title=row["Case"], yticks=[], ymargin=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.supylabel("H100 milliseconds, forward and backward")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
