"""GPU time by PyTorch's profiler, for the scripts that time the peers."""

from collections.abc import Callable

import torch


def kernel_ms(run: Callable[[], object]) -> float:
    """The sum of the kernels' times, which leaves out any wait for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = [event for event in profile.profiler.kineto_results.events() if not event.is_user_annotation()]
    return round(sum(event.duration_ns() for event in events if event.device_type().name == "CUDA") / 1e6, 3)
