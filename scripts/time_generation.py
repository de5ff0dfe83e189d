#!/usr/bin/env python3
"""Times transformers' `generate` on a checkpoint, on the CPU or on CUDA.

The prompts and the fields of the output follow the `generate` example, so that these two commands can be
compared:

    cargo run --release --example generate -- --model FOLDER --device cpu --time 128 --max-tokens 64
    scripts/time_generation.py FOLDER --device cpu --time 128 --max-tokens 64

With `--write NAME` it first fills FOLDER with random weights in the shape of a published model.
"""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.generation import BaseStreamer

WARM_UP_TOKENS = 4
PUBLISHED: dict[str, Callable[[], PreTrainedConfig]] = {
    "mamba2-130m": lambda: transformers.Mamba2Config(
        vocab_size=50288,
        hidden_size=768,
        num_hidden_layers=24,
        num_heads=24,
        head_dim=64,
        state_size=128,
        n_groups=1,
        tie_word_embeddings=True,
    ),
    "qwen3.5-0.8b": lambda: transformers.Qwen3_5TextConfig(
        vocab_size=248320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
}


class Clock(BaseStreamer):
    """Notes when the prompt, and then each new token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(model: PreTrainedModel, batch: int, length: int, tokens: int) -> dict[str, float]:
    vocabulary = model.get_input_embeddings().num_embeddings
    prompts = ((torch.arange(length) * 7919 + torch.arange(batch)[:, None]) % vocabulary).to(model.device)
    clock = Clock()
    model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=tokens, do_sample=False, streamer=clock
    )
    first, *steps = [(end - start) * 1e3 for start, end in itertools.pairwise(clock.times)]
    assert len(steps) == tokens - 1, "generation stopped early"
    step = statistics.median(steps)
    return {
        "batch": batch,
        "prompt_tokens": length,
        "prompt_ms": round(first, 3),
        "step_ms": round(step, 3),
        "tokens_per_s": round(batch * 1e3 / step, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", choices=PUBLISHED, help="make the folder, with random weights")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["f32", "bf16"], help="default: bf16 on CUDA, f32 on the CPU")
    parser.add_argument("--time", type=int, nargs="+", default=[128], help="the prompts' lengths")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--samples", type=int, default=1, help="the batch")
    options = parser.parse_args()
    if hasattr(os, "sched_getaffinity"):
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    if options.write:
        options.folder.mkdir(parents=True)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(PUBLISHED[options.write]()).save_pretrained(options.folder)

    precision = options.precision or ("bf16" if options.device == "cuda" else "f32")
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.folder, dtype=dtype).to(options.device).eval()
    model.generation_config.eos_token_id = None
    setting = {
        "peer": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "CPU",
        "threads": torch.get_num_threads(),
        "precision": precision,
    }
    for length in options.time:
        measure(model, options.samples, length, WARM_UP_TOKENS)
        print(json.dumps(setting | measure(model, options.samples, length, options.max_tokens)), flush=True)


if __name__ == "__main__":
    main()
