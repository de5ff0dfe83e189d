#!/usr/bin/env python3
"""Prints JSON lines of passages from the novels, with the lengths that web pages have.

The median is about 500 GPT-2 tokens. With `--pairs`, they are shorter, and their first quarter is a prompt and the rest
its answer. The output is the same at every run.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

CORPUS = Path(__file__).parent.parent / "examples/pretrain/corpus"
LEAST_WORDS = 8


def passages(words: list[str], rng: random.Random, count: int, median: int, most: int) -> Iterator[list[str]]:
    for _ in range(count):
        length = max(LEAST_WORDS, min(most, round(median * rng.lognormvariate(0, 0.9))))
        start = rng.randrange(len(words) - length)
        yield words[start : start + length]


def as_pair(words: list[str]) -> dict[str, str]:
    cut = len(words) // 4
    return {"prompt": " ".join(words[:cut]), "answer": " " + " ".join(words[cut:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", action="store_true", help="print prompts and answers")
    options = parser.parse_args()
    words = " ".join(file.read_text(encoding="utf-8") for file in sorted(CORPUS.glob("*.txt"))).split()
    rng = random.Random(0)
    pages = [{"text": " ".join(page)} for page in passages(words, rng, count=6_000, median=390, most=20_000)]
    pairs = [as_pair(pair) for pair in passages(words, rng, count=3_000, median=300, most=1_200)]
    for record in pairs if options.pairs else pages:
        print(json.dumps(record))


if __name__ == "__main__":
    main()
