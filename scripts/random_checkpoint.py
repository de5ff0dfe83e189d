#!/usr/bin/env python3
"""Has a model's own library write a checkpoint of a published size, with random weights in bf16.

    scripts/random_checkpoint.py qwen3.5-0.8b runs/qwen
    cargo run --example export -- --model runs/qwen --out runs/qwen-again --logits runs/qwen.logits
    scripts/compare_logits.py runs/qwen.logits runs/qwen runs/qwen-again

It needs torch and transformers 5, and rwkv7-hf for RWKV-7.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

NOISE = 0.02


def mamba2() -> PreTrainedModel:
    config = transformers.Mamba2Config(
        vocab_size=50288, hidden_size=768, num_hidden_layers=24, num_heads=24, head_dim=64, state_size=128,
        n_groups=1, tie_word_embeddings=True, initializer_range=0.02, chunk_size=32,
    )  # fmt: skip
    return transformers.Mamba2ForCausalLM(config)


def rwkv7() -> PreTrainedModel:
    from rwkv7_hf import RWKV7Config, RWKV7ForCausalLM

    config = RWKV7Config(
        vocab_size=65536, hidden_size=768, num_hidden_layers=12, head_dim=64, intermediate_size=3072,
        decay_low_rank_dim=64, a_low_rank_dim=64, v_low_rank_dim=32, gate_low_rank_dim=128,
    )  # fmt: skip
    return RWKV7ForCausalLM(config)


def qwen() -> PreTrainedModel:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = dict(
        vocab_size=248320, hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, num_attention_heads=8,
        num_key_value_heads=2, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16,
        max_position_embeddings=262144, tie_word_embeddings=True,
        rope_parameters=rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    )  # fmt: skip
    vision = dict(depth=12, hidden_size=768, intermediate_size=3072, num_heads=12, out_hidden_size=1024)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    return transformers.Qwen3_5ForConditionalGeneration(config)


MODELS: dict[str, Callable[[], PreTrainedModel]] = {"mamba2-130m": mamba2, "rwkv7-0.1b": rwkv7, "qwen3.5-0.8b": qwen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")

    torch.manual_seed(options.seed)
    model = MODELS[options.model]()
    # A start value of 0 or 1 would hide a weight that is read wrongly.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.min() == weight.max():
                weight.add_(torch.randn_like(weight), alpha=NOISE)
    model.to(torch.bfloat16).save_pretrained(options.folder, max_shard_size="1GB")
    print(f"wrote {model.num_parameters():,} parameters to {options.folder}")


if __name__ == "__main__":
    main()
