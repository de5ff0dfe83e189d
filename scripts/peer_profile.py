"""What the scripts that time the peers share: GPU time by PyTorch's profiler, and a training step."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

LENGTH = 2048
LORA_TARGETS = r".*\.(in_proj_qkv|in_proj_z|(out|q|k|v|o|up|gate|down)_proj)"
# The compiler may still make graphs in the second step.
WARM_UPS = 3
RUNS = 5


def kernel_ms(run: Callable[[], object]) -> float:
    """The sum of the kernels' times, which leaves out any wait for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = [event for event in profile.profiler.kineto_results.events() if not event.is_user_annotation()]
    return round(sum(event.duration_ns() for event in events if event.device_type().name == "CUDA") / 1e6, 3)


def wall_ms(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def time_step(model: nn.Module, loss: Callable[[], Tensor], tokens: int) -> dict[str, object]:
    """Times the forward, the backward, clipping and fused AdamW. Weights in bf16 are updated through f32 copies."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    narrow = [weight for weight in weights if weight.dtype != torch.float32]
    copies = [weight.detach().float() for weight in narrow]
    gradients = [torch.empty_like(copy) for copy in copies]
    for copy, gradient in zip(copies, gradients, strict=True):
        copy.grad = gradient
    masters = copies + [weight for weight in weights if weight.dtype == torch.float32]
    optimizer = torch.optim.AdamW(masters, lr=2e-5, fused=True)

    def step() -> None:
        loss().backward()
        with torch.no_grad():
            if narrow:
                torch._foreach_copy_(gradients, [weight.grad for weight in narrow])
            nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            if narrow:
                torch._foreach_copy_(narrow, copies)
        model.zero_grad()

    for _ in range(WARM_UPS):
        wall_ms(step)
    torch.cuda.reset_peak_memory_stats()
    wall, gpu = statistics.median(wall_ms(step) for _ in range(RUNS)), kernel_ms(step)
    return {
        "parameters": sum(weight.numel() for weight in weights),
        "tokens_per_s": round(tokens / gpu * 1e3),
        "gpu_step_ms": round(gpu, 1),
        "wall_step_ms": round(wall, 1),
        "peak_mib": torch.cuda.max_memory_allocated() >> 20,
    }
