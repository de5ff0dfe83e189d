#!/usr/bin/env python3
"""Prints the logits that the `rwkv` package gives for some tokens, from an RWKV-7 model and tuned start states.

    scripts/run_rwkv_state.py MODEL.pth STATE.pth > logits.json
    TUNED_MODEL=RUN TUNED_LOGITS=logits.json cargo test --test suite models::start_states

A STATE.pth that does not exist is written with random states.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="0", RWKV_CUDA_ON="0")
with contextlib.redirect_stdout(sys.stderr):
    from rwkv.model import RWKV

TOKENS = [0, 5, 17, 2, 30, 9]


def main(model_file: Path, state_file: Path) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        model = RWKV(model=str(model_file.with_suffix("")), strategy="cpu fp32")
    state = model.generate_zero_state()
    names = [f"blocks.{layer}.att.time_state" for layer in range(model.n_layer)]
    if not state_file.exists():
        torch.manual_seed(0)
        torch.save({name: torch.randn_like(state[1]).bfloat16() for name in names}, state_file)
    tuned = torch.load(state_file, weights_only=True)
    state[1::3] = [tuned[name].float() for name in names]
    logits, _ = model.forward(TOKENS, state)
    print(json.dumps({"tokens": TOKENS, "logits": [round(logit, 6) for logit in logits.tolist()]}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
