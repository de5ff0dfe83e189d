#!/usr/bin/env python3
"""Has a model's own library write a checkpoint of a published size, with random weights in bf16.

    scripts/random_checkpoint.py qwen3.5-0.8b runs/qwen
    cargo run --example export -- --model runs/qwen --out runs/qwen-again --logits runs/qwen.logits
    scripts/compare_logits.py runs/qwen.logits runs/qwen runs/qwen-again

It needs torch and transformers 5, and rwkv7-hf for RWKV-7.
"""

import argparse
from collections.abc import Callable
from functools import partial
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


def qwen(width: int, hidden: int, layers: int, heads: int, value_heads: int, is_tied: bool) -> PreTrainedModel:
    """Every size has the smallest one's vision tower, which we do not load."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = dict(
        vocab_size=248320, hidden_size=width, intermediate_size=hidden, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=heads // 4, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=value_heads, max_position_embeddings=262144, tie_word_embeddings=is_tied,
        rope_parameters=rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    )  # fmt: skip
    vision = dict(depth=12, hidden_size=768, intermediate_size=3072, num_heads=12, out_hidden_size=width)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=is_tied)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def granite() -> PreTrainedModel:
    config = transformers.GraniteMoeHybridConfig(
        vocab_size=100352, hidden_size=768, intermediate_size=2048, shared_intermediate_size=2048,
        num_hidden_layers=32, layer_types=["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        num_attention_heads=12, num_key_value_heads=4, mamba_n_heads=48, mamba_d_head=32, mamba_d_state=128,
        num_local_experts=0, num_experts_per_tok=0, position_embedding_type="nope", tie_word_embeddings=True,
        attention_multiplier=0.015625, embedding_multiplier=12.0, logits_scaling=3.0, residual_multiplier=0.246,
    )  # fmt: skip
    return transformers.GraniteMoeHybridForCausalLM(config)


def nemotron() -> PreTrainedModel:
    config = transformers.NemotronHConfig(
        vocab_size=131072, hidden_size=3072, intermediate_size=12288, num_attention_heads=32, num_key_value_heads=8,
        head_dim=128, mamba_num_heads=112, mamba_head_dim=64, ssm_state_size=128, n_groups=8,
        hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    )  # fmt: skip
    return transformers.NemotronHForCausalLM(config)


def falcon() -> PreTrainedModel:
    config = transformers.FalconH1Config(
        vocab_size=32784, hidden_size=1024, intermediate_size=2048, num_hidden_layers=36, num_attention_heads=8,
        num_key_value_heads=2, head_dim=64, mamba_d_ssm=1536, mamba_n_heads=24, mamba_d_head=64, mamba_d_state=128,
    )  # fmt: skip
    return transformers.FalconH1ForCausalLM(config)


def olmo() -> PreTrainedModel:
    """transformers' defaults are the published sizes."""
    return transformers.OlmoHybridForCausalLM(transformers.OlmoHybridConfig())


MODELS: dict[str, Callable[[], PreTrainedModel]] = {
    "mamba2-130m": mamba2,
    "rwkv7-0.1b": rwkv7,
    "qwen3.5-0.8b": partial(qwen, width=1024, hidden=3584, layers=24, heads=8, value_heads=16, is_tied=True),
    "qwen3.5-4b": partial(qwen, width=2560, hidden=9216, layers=32, heads=16, value_heads=32, is_tied=True),
    "qwen3.5-9b": partial(qwen, width=4096, hidden=12288, layers=32, heads=16, value_heads=32, is_tied=False),
    "granite-4.0-h-350m": granite,
    "nemotron-h-4b": nemotron,
    "falcon-h1-0.5b": falcon,
    "olmo-hybrid-7b": olmo,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="where the weights are drawn, in f32")
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")

    torch.manual_seed(options.seed)
    with torch.device(options.device):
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
