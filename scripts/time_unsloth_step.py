#!/usr/bin/env python3
"""Times Unsloth's LoRA step as `time_peer_step.py qwen-lora` times PEFT's, and prints a JSON line.

    scripts/time_unsloth_step.py qwen                         # 4 rows
    scripts/time_unsloth_step.py qwen --rows 1 --recompute    # with Unsloth's gradient checkpointing

The folder holds a Qwen3.5 and a tokenizer. Use an environment without flash-linear-attention: Unsloth brings its own
copy, and cannot compile its delta rule with version 0.6.2.
"""

import argparse
import json
import os
from pathlib import Path

import torch

from peer_profile import LENGTH, LORA_TARGETS, time_step

# The ids after these stand for images and videos.
TEXT_TOKENS = 248_000


def measure(folder: Path, rows: int, recomputes: bool) -> dict[str, object]:
    # The patch for f16 is not needed in bf16, and keeps torch 2.11 from compiling the delta rule's layers.
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_GATED_NORM_FP16="0")
    from unsloth import FastLanguageModel

    checkpointing = "unsloth" if recomputes else False
    model, _ = FastLanguageModel.from_pretrained(
        model_name=str(folder),
        max_seq_length=LENGTH,
        dtype=torch.bfloat16,
        load_in_4bit=False,
        load_in_16bit=True,
        text_only=True,
        use_gradient_checkpointing=checkpointing,
        device_map={"": 0},
    )
    model = FastLanguageModel.get_peft_model(
        model,
        r=16,
        lora_alpha=32,
        lora_dropout=0,
        target_modules=LORA_TARGETS,
        use_gradient_checkpointing=checkpointing,
        max_seq_length=LENGTH,
    )
    FastLanguageModel.for_training(model, use_gradient_checkpointing=checkpointing)
    model.train()
    tokens = torch.randint(TEXT_TOKENS, (rows, LENGTH), device="cuda")

    def loss() -> torch.Tensor:
        # The adapters are f32, and Unsloth's trainer does the same.
        with torch.autocast("cuda", torch.bfloat16):
            mean: torch.Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        return mean

    return {"case": "unsloth", "rows": rows, "recompute": recomputes} | time_step(model, loss, tokens.numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--recompute", action="store_true")
    options = parser.parse_args()
    print(json.dumps(measure(options.folder, options.rows, options.recompute)))


if __name__ == "__main__":
    main()
