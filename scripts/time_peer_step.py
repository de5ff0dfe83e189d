#!/usr/bin/env python3
"""Times the Python libraries' side of a job that `time_job.py` times, and prints a JSON line.

    scripts/time_peer_step.py rwkv7        # flash-linear-attention's model of `--preset 125m`, on 8 rows
    scripts/time_peer_step.py qwen-lora    # transformers' Qwen3.5 0.8B with PEFT, on 4 rows

A step is the forward, the loss, the backward, clipping and fused AdamW on f32 copies of bf16 weights. Rows have 2,048
tokens and no documents. `tokens_per_s` counts GPU time alone, so it is what a host that never stalls would reach.

It needs torch, flash-linear-attention 0.6.2 and causal-conv1d. The Mamba models need mamba-ssm too, and Qwen3.5 peft.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import fla.models
import torch
from fla.modules import FusedCrossEntropyLoss, GatedMLP, RMSNorm
from torch import Tensor, nn

from peer_profile import LENGTH, LORA_TARGETS, time_step

FLA_COMMON: dict[str, Any] = {"hidden_size": 768, "vocab_size": 50304, "use_cache": False, "use_l2warp": False}
DELTA_RULE: dict[str, Any] = {"num_hidden_layers": 12, "num_heads": 6, "head_dim": 128, "expand_v": 1}
RWKV_RANKS = {"decay_low_rank_dim": 64, "a_low_rank_dim": 64, "v_low_rank_dim": 32, "gate_low_rank_dim": 128}
FLA_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "rwkv7": ("RWKV7", {"num_hidden_layers": 12, "head_dim": 64, "hidden_ratio": 4} | RWKV_RANKS),
    "gated-delta": ("GatedDeltaNet", DELTA_RULE),
    "kda": ("KDA", DELTA_RULE),
    "mamba2": ("Mamba2", {"num_hidden_layers": 24, "chunk_size": 256}),
    "mamba3": ("Mamba3", {"num_hidden_layers": 12, "tie_word_embeddings": True}),
}
QWEN: dict[str, Any] = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "use_cache": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

# A model, and its loss on a fixed batch of so many tokens.
Job = tuple[nn.Module, Callable[[], Tensor], int]


class WithMlp(nn.Module):
    """Mamba-3's authors follow each mixer with a gated MLP, as our preset does. flash-linear-attention's has none."""

    def __init__(self, mixer: nn.Module, width: int) -> None:
        super().__init__()
        self.mixer, self.norm, self.mlp = mixer, RMSNorm(width), GatedMLP(width, intermediate_size=2 * width)

    def forward(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        hidden, *rest = self.mixer(*arguments, **options)
        return hidden + self.mlp(self.norm(hidden)), *rest


def pretraining(name: str, overrides: dict[str, int]) -> Job:
    family, sizes = FLA_MODELS[name]
    config = getattr(fla.models, f"{family}Config")(**(FLA_COMMON | sizes | overrides))
    model = getattr(fla.models, f"{family}ForCausalLM")(config)
    if name == "mamba3":
        model.backbone.layers = nn.ModuleList(WithMlp(layer, config.hidden_size) for layer in model.backbone.layers)
    model.to("cuda", torch.bfloat16).train()
    tokens = torch.randint(config.vocab_size, (8, LENGTH), device="cuda")
    return model, lambda: model(input_ids=tokens, labels=tokens).loss, tokens.numel()


def compile_layers(decoder: Any) -> None:
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    # Under torch 2.11's compiler, transformers would trace its slow reference loops in place of these kernels.
    for function in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule"):
        setattr(qwen, function, torch.compiler.disable(getattr(qwen, function)))
    torch._dynamo.config.recompile_limit = 64
    for module in (*decoder.layers, decoder.norm):
        module.compile(dynamic=False)


def fine_tuning(with_lora: bool, compiles: bool, overrides: dict[str, int]) -> Job:
    import peft
    import transformers

    with torch.device("cuda"):
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**(QWEN | overrides)))
    model.to(torch.bfloat16).train()
    if with_lora:
        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules=LORA_TARGETS)
        peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    if compiles:
        compile_layers(model.model)
    tokens = torch.randint(QWEN["vocab_size"], (4, LENGTH), device="cuda")

    def loss() -> Tensor:
        logits = model.lm_head(model.model(input_ids=tokens).last_hidden_state)
        return FusedCrossEntropyLoss(inplace_backward=True)(logits.flatten(0, 1), tokens.flatten())

    return model, loss, tokens.numel()


def measure(name: str, layers: int | None, compiles: bool) -> dict[str, object]:
    overrides = {"num_hidden_layers": layers} if layers else {}
    if name in FLA_MODELS:
        job = pretraining(name, overrides)
    else:
        job = fine_tuning(name == "qwen-lora", compiles, overrides)
    return {"case": name, "compiled": compiles} | time_step(*job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=[*FLA_MODELS, "qwen-lora", "qwen-full"])
    parser.add_argument("--layers", type=int, help="default: the job's")
    parser.add_argument("--compile", action="store_true", help="runs torch.compile on each of Qwen3.5's layers")
    options = parser.parse_args()
    if options.compile and options.job in FLA_MODELS:
        parser.error("--compile is only for Qwen3.5")
    print(json.dumps(measure(options.job, options.layers, options.compile)))


if __name__ == "__main__":
    main()
