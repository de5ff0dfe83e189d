#!/usr/bin/env python3
"""Repeats a LoRA run in PEFT, from the same start, and compares the losses.

    pretrain --init-from BASE --data answers.jsonl --val-data answers.jsonl --lora 8 --steps 200 \\
        --context LENGTH --batch-size RECORDS --out run --stop-after 1
    export --model run --format peft --out start
    pretrain --resume --out run
    scripts/compare_peft.py BASE start answers.jsonl run

Every step must read each record once: each is a `prompt` and an `answer` that fill a row of LENGTH tokens,
with the end token. The first step moves only the factors that start at zero, so the script zeroes them again.
Where transformers joins two of our matrices, as in Qwen3.5's `q_proj`, --freeze both.
It needs transformers and peft.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100
# The last steps, whose mean loss is compared.
TAIL = 20


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def batch(base: str, records: list[dict[str, Any]]) -> tuple[Tensor, Tensor]:
    tokenizer, rows, labels = AutoTokenizer.from_pretrained(base), [], []
    for record in records:
        prompt = tokenizer(record["prompt"]).input_ids
        answer = [*tokenizer(record["answer"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        rows.append(prompt + answer)
        labels.append([IGNORED] * len(prompt) + answer)
    return torch.tensor(rows), torch.tensor(labels)


def train(model: Any, ids: Tensor, labels: Tensor, rates: list[float]) -> list[float]:
    learning = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in learning.items():
        if "lora_B" in name:
            torch.nn.init.zeros_(weight)
    optimizer, losses = torch.optim.AdamW(learning.values(), betas=(0.9, 0.95), weight_decay=0.0), []
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learning.values(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", help="a folder that transformers loads")
    parser.add_argument("start", help="the run's adapter after its first step")
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tolerance", type=float, default=0.02, help="default: %(default)s")
    options = parser.parse_args()

    steps = [line for line in lines(options.run / "metrics.jsonl") if "loss" in line]
    base = AutoModelForCausalLM.from_pretrained(options.base, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, options.start, is_trainable=True).to(options.device)
    ids, labels = (tensor.to(options.device) for tensor in batch(options.base, lines(options.data)))
    ours = [step["loss"] for step in steps]
    theirs = train(model, ids, labels, [step["learning_rate"] for step in steps])
    largest = max(abs(own - other) for own, other in zip(ours, theirs, strict=True))
    print(f"first loss    {ours[0]:.4f}, and PEFT's {theirs[0]:.4f}")
    print(f"last {TAIL} steps {mean(ours[-TAIL:]):.4f}, and PEFT's {mean(theirs[-TAIL:]):.4f}")
    print(f"largest gap   {largest:.4f} in {len(ours)} steps")
    sys.exit(0 if abs(mean(ours[-TAIL:]) - mean(theirs[-TAIL:])) <= options.tolerance else 1)


if __name__ == "__main__":
    main()
