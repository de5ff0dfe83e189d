#!/usr/bin/env python3
"""Trains one of flash-linear-attention's language models on bytes, for the benchmark to repeat.

    scripts/train_fla.py rwkv7 runs/fla-rwkv7
    cargo bench --features cuda --bench speed -- --peer-run runs/fla-rwkv7

The model is that of `LanguageModelConfig::preset` with an untied head. It has f32 weights and
computes under bf16 autocast. The folder receives:

    config.json         the model
    model.safetensors   its start weights
    batches.bin         [steps, batch, length + 1] bytes
    run.json            the sizes, the optimizer's settings, and each step's learning rate and loss

It needs torch and flash-linear-attention 0.6.2. Mamba2 needs mamba-ssm and causal-conv1d too.
"""

import argparse
import json
import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

import fla.models
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

CORPUS = Path(__file__).resolve().parent.parent / "examples" / "pretrain" / "corpus"
VOCABULARY = 256
PEAK_RATE = 6e-4
WARM_UP_SHARE = 0.1
FINAL_RATE_SHARE = 0.1


@dataclass(frozen=True)
class AdamWSettings:
    """The fields and the defaults of `ClippedAdamWConfig`."""

    beta_1: float = 0.9
    beta_2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.1
    max_gradient_norm: float = 1.0


RECIPES = {
    "rwkv7": AdamWSettings(beta_2=0.99, epsilon=1e-18),
    "gated-delta": AdamWSettings(),
    "mamba2": AdamWSettings(),
}


def new_model(architecture: str, width: int, layers: int) -> nn.Module:
    def rank(factor: float) -> int:
        return 32 * max(1, round(factor * math.sqrt(width) / 32))

    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "tie_word_embeddings": False,
        "use_cache": False,
        "use_l2warp": False,
    }
    if architecture == "rwkv7":
        factors = {"decay": 2.5, "a": 2.5, "v": 1.7, "gate": 5.0}
        ranks = {f"{name}_low_rank_dim": rank(factor) for name, factor in factors.items()}
        return fla.models.RWKV7ForCausalLM(fla.models.RWKV7Config(**common, **ranks))
    if architecture == "gated-delta":
        sizes = {"num_heads": math.ceil(width / 128), "intermediate_size": 64 * math.ceil(width * 8 // 3 / 64)}
        config = fla.models.GatedDeltaNetConfig(**common, **sizes, head_dim=128, expand_v=1)
        return fla.models.GatedDeltaNetForCausalLM(config)
    return fla.models.Mamba2ForCausalLM(fla.models.Mamba2Config(**common))


def new_optimizer(model: nn.Module, settings: AdamWSettings) -> torch.optim.AdamW:
    """As `ClippedAdamW`: matrices decay unless they are low-rank, and RWKV-7's decay bias learns twice as fast."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        decays = name.endswith(".weight") and weight.dim() > 1 and "_lora." not in name
        rate_factor = 2.0 if name.endswith("w_lora.lora.2.bias") else 1.0
        groups.setdefault((settings.weight_decay if decays else 0.0, rate_factor), []).append(weight)
    return torch.optim.AdamW(
        [
            {"params": weights, "weight_decay": decay, "rate_factor": rate_factor}
            for (decay, rate_factor), weights in groups.items()
        ],
        betas=(settings.beta_1, settings.beta_2),
        eps=settings.epsilon,
        fused=True,
    )


def learning_rates(steps: int) -> list[float]:
    """A linear warm-up, then half a cosine."""
    warm_up = math.ceil(WARM_UP_SHARE * steps)

    def share(step: int) -> float:
        if step <= warm_up:
            return step / warm_up
        cosine = 0.5 + 0.5 * math.cos(math.pi * (step - warm_up) / (steps - warm_up))
        return FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine

    return [PEAK_RATE * share(step) for step in range(1, steps + 1)]


def draw_batches(text: bytes, steps: int, batch: int, length: int) -> Tensor:
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length + 1, 1)
    return windows[torch.randint(len(windows), (steps, batch))].contiguous()


def train_step(
    model: nn.Module, optimizer: torch.optim.AdamW, rows: Tensor, rate: float, max_gradient_norm: float
) -> float:
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(input_ids=rows[:, :-1].long()).logits
    loss = nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].long().flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_gradient_norm)
    for group in optimizer.param_groups:
        group["lr"] = rate * group["rate_factor"]
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("architecture", choices=RECIPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, nargs="+", default=sorted(CORPUS.glob("*.txt")), help="text files")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    sizes = {"steps": 300, "batch": 8, "length": 1024, "width": 768, "layers": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    if any(getattr(options, name) < 1 for name in sizes):
        parser.error("every size needs to be positive")
    text = b"".join(path.read_bytes() for path in options.data)
    if len(text) <= options.length:
        parser.error(f"--data has {len(text)} bytes, but needs more than --length")

    torch.manual_seed(options.seed)
    batches = draw_batches(text, options.steps, options.batch, options.length)
    model = new_model(options.architecture, options.width, options.layers).train()
    options.folder.mkdir(parents=True, exist_ok=True)
    # An earlier run's losses must not stay beside new weights.
    (options.folder / "run.json").unlink(missing_ok=True)
    weights = {name: weight.contiguous() for name, weight in model.state_dict().items()}
    save_file(weights, options.folder / "model.safetensors")
    model.config.save_pretrained(options.folder)
    (options.folder / "batches.bin").write_bytes(batches.numpy().tobytes())

    settings, rates = RECIPES[options.architecture], learning_rates(options.steps)
    optimizer = new_optimizer(model.to(options.device), settings)
    losses = [
        train_step(model, optimizer, rows, rate, settings.max_gradient_norm)
        for rows, rate in zip(batches.to(options.device), rates, strict=True)
    ]
    run = {name: getattr(options, name) for name in ["architecture", "width", "layers", "batch", "length"]}
    details = {"optimizer": asdict(settings), "learning_rates": rates, "losses": losses}
    (options.folder / "run.json").write_text(json.dumps(run | details, allow_nan=False))
    print(json.dumps(run | {"first_loss": losses[0], "final_loss": statistics.mean(losses[-20:])}))


if __name__ == "__main__":
    main()
