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
import statistics
import time
from collections.abc import Callable
from typing import Any

import fla.models
import torch
from fla.modules import FusedCrossEntropyLoss, GatedMLP, RMSNorm
from torch import Tensor, nn

from peer_profile import kernel_ms

LENGTH = 2048
RUNS = 5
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
LORA_TARGETS = r".*\.(in_proj_qkv|in_proj_z|(out|q|k|v|o|up|gate|down)_proj)"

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


def fine_tuning(with_lora: bool, overrides: dict[str, int]) -> Job:
    import peft
    import transformers

    with torch.device("cuda"):
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**(QWEN | overrides)))
    model.to(torch.bfloat16).train()
    if with_lora:
        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules=LORA_TARGETS)
        peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    tokens = torch.randint(QWEN["vocab_size"], (4, LENGTH), device="cuda")

    def loss() -> Tensor:
        logits = model.lm_head(model.model(input_ids=tokens).last_hidden_state)
        return FusedCrossEntropyLoss(inplace_backward=True)(logits.flatten(0, 1), tokens.flatten())

    return model, loss, tokens.numel()


def wall_ms(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def measure(name: str, layers: int | None) -> dict[str, object]:
    overrides = {"num_hidden_layers": layers} if layers else {}
    is_fla = name in FLA_MODELS
    model, loss, tokens = pretraining(name, overrides) if is_fla else fine_tuning(name == "qwen-lora", overrides)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().float() for weight in weights]
    gradients = [torch.empty_like(master) for master in masters]
    for master, gradient in zip(masters, gradients, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, lr=2e-5, fused=True)

    def step() -> None:
        loss().backward()
        with torch.no_grad():
            torch._foreach_copy_(gradients, [weight.grad for weight in weights])
            nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        model.zero_grad()

    wall_ms(step)
    torch.cuda.reset_peak_memory_stats()
    wall, gpu = statistics.median(wall_ms(step) for _ in range(RUNS)), kernel_ms(step)
    return {
        "case": name,
        "parameters": sum(weight.numel() for weight in weights),
        "tokens_per_s": round(tokens / gpu * 1e3),
        "gpu_step_ms": round(gpu, 1),
        "wall_step_ms": round(wall, 1),
        "peak_mib": torch.cuda.max_memory_allocated() >> 20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=[*FLA_MODELS, "qwen-lora", "qwen-full"])
    parser.add_argument("--layers", type=int, help="default: the job's")
    options = parser.parse_args()
    print(json.dumps(measure(options.job, options.layers)))


if __name__ == "__main__":
    main()
