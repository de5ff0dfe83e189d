#!/usr/bin/env python3
"""Prints JSON lines of passages from the novels, with the lengths that web pages have.

The median is about 500 GPT-2 tokens. The output is the same at every run.
"""

import json
import random
from pathlib import Path

CORPUS = Path(__file__).parent.parent / "examples/pretrain/corpus"
DOCUMENTS = 6_000
MEDIAN_WORDS, LEAST_WORDS, MOST_WORDS = 390, 8, 20_000


def main() -> None:
    words = " ".join(file.read_text(encoding="utf-8") for file in sorted(CORPUS.glob("*.txt"))).split()
    rng = random.Random(0)
    for _ in range(DOCUMENTS):
        length = max(LEAST_WORDS, min(MOST_WORDS, round(MEDIAN_WORDS * rng.lognormvariate(0, 0.9))))
        start = rng.randrange(len(words) - length)
        print(json.dumps({"text": " ".join(words[start : start + length])}))


if __name__ == "__main__":
    main()
