#!/usr/bin/env python3
"""Times transformers' PyTorch code for the gated delta rule and the Mamba2 scan on the CPU.

The cases, their inputs and the fields of the output follow `benches/speed`, so that these two
commands can be compared:

    taskset -c 0-3 cargo bench --bench speed -- --device cpu gdn-train --batch 1 --length 512
    taskset -c 0-3 scripts/time_transformers.py gdn-train --batch 1 --length 512

It needs torch and transformers 5.17, without flash-linear-attention or mamba-ssm, to which
transformers would hand the calls.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule


def step_and_rate(batch: int, length: int, heads: int) -> tuple[Tensor, Tensor]:
    """Step sizes and negative rates, over the ranges that a fresh model has."""
    steps = (torch.randn(batch, length, heads) * 0.5).exp() * torch.logspace(-3, -1, heads)
    return steps, torch.linspace(-1, -16, heads)[torch.randperm(heads)]


@dataclass(frozen=True)
class GatedDelta:
    heads: int
    size: int

    def inputs(self, batch: int, length: int) -> list[Tensor]:
        vectors = [torch.randn(batch, length, self.heads, self.size) for _ in "qkv"]
        steps, rates = step_and_rate(batch, length, self.heads)
        return [*vectors, steps * rates, torch.randn_like(steps).sigmoid()]

    def run(self, inputs: list[Tensor], chunk: int) -> Tensor:
        output: Tensor
        output, _ = torch_chunk_gated_delta_rule(*inputs, chunk_size=chunk, use_qk_l2norm_in_kernel=True)
        return output


@dataclass(frozen=True)
class Ssd:
    heads: int
    head_size: int = 64
    state_size: int = 128

    def inputs(self, batch: int, length: int) -> list[Tensor]:
        keys = [torch.randn(batch, length, 1, self.state_size) for _ in "BC"]
        x = torch.randn(batch, length, self.heads, self.head_size)
        return [x, *step_and_rate(batch, length, self.heads), *keys]

    def run(self, inputs: list[Tensor], chunk: int) -> Tensor:
        output: Tensor = mamba2_chunk_scan(*inputs, chunk_size=chunk)
        return output


CASES: dict[str, GatedDelta | Ssd] = {
    "gdn-train": GatedDelta(heads=16, size=128),
    "gdn-small": GatedDelta(heads=12, size=64),
    "ssd-train": Ssd(heads=32),
    "ssd-small": Ssd(heads=24),
}


def median_ms(run: Callable[[], object], runs: int) -> float:
    """The median time of `runs` calls after one warm-up."""
    run()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) * 1e3, 3)


def forward_backward_ms(case: GatedDelta | Ssd, batch: int, length: int, chunk: int, runs: int) -> float:
    torch.manual_seed(0)
    inputs = [tensor.requires_grad_() for tensor in case.inputs(batch, length)]
    output_grad = torch.randn_like(case.run(inputs, chunk))
    return median_ms(lambda: torch.autograd.grad(case.run(inputs, chunk), inputs, output_grad), runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--chunk", type=int, nargs="+", default=[32, 64, 128], help="chunk lengths to try")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if hasattr(os, "sched_getaffinity"):
        torch.set_num_threads(len(os.sched_getaffinity(0)))

    for name in options.cases:
        for chunk in options.chunk:
            row = {
                "case": name,
                "peer": f"transformers {transformers.__version__}, torch {torch.__version__}",
                "threads": torch.get_num_threads(),
                "batch": options.batch,
                "length": options.length,
                "chunk": chunk,
                "fwd_bwd_ms": forward_backward_ms(
                    CASES[name], options.batch, options.length, chunk, options.runs
                ),
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
