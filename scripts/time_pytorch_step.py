#!/usr/bin/env python3
"""Times a training step of `pretrain`'s default model, RWKV-7, in plain PyTorch on the CPU.

    taskset -c 0,1 cargo run --release --example pretrain -- --device cpu --steps 100
    taskset -c 0,1 scripts/time_pytorch_step.py

A step is the forward from a carried state, the loss, the backward, clipping and fused AdamW, in f32.
The recurrence is timed token by token (chunk 1) and as matrix products over chunks. It needs torch.
"""

import argparse
import json
import math
import os
import statistics
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, LAYERS, HEAD_SIZE = 256, 96, 2, 32
HEADS = WIDTH // HEAD_SIZE
RANK, GATE_RANK = 32, 64
BATCH, CONTEXT = 16, 64
MIN_LOG_DECAY = -math.exp(-0.5)

# A layer's last input to each block, and its recurrent state.
State = tuple[Tensor, Tensor, Tensor]


def wkv7(inputs: list[Tensor], state: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """`inputs` are r, w, k, v, a and b, as `[batch, heads, time, head_size]`."""
    outputs = []
    for r, w, k, v, a, b in zip(*(x.split(chunk, 2) for x in inputs), strict=True):
        if chunk == 1:
            state = state * w.exp().mT + b.mT * (a @ state) + k.mT * v
            outputs.append(r @ state)
            continue
        sums = w.cumsum(2)
        decay, growth = sums.exp(), (-sums).exp()
        r, a, b, k = r * decay, a * (sums - w).exp(), b * growth, k * growth
        read = a @ state + (a @ k.mT).tril(-1) @ v
        corrections = torch.linalg.solve_triangular(-(a @ b.mT), read, upper=False, unitriangular=True)
        outputs.append(r @ state + (r @ b.mT).tril() @ corrections + (r @ k.mT).tril() @ v)
        state = decay[:, :, -1:].mT * (state + b.mT @ corrections + k.mT @ v)
    return torch.cat(outputs, 2), state


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def low_rank(activation: nn.Module) -> nn.Module:
    return nn.Sequential(linear(WIDTH, RANK), activation, nn.Linear(RANK, WIDTH), nn.Sigmoid())


def to_previous(x: Tensor, history: Tensor) -> Tensor:
    return torch.cat([history, x[:, :-1]], 1) - x


def split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, HEAD_SIZE))


class Layer(nn.Module):
    def __init__(self, is_first: bool, chunk: int) -> None:
        super().__init__()
        self.chunk = chunk
        self.time_norm, self.channel_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mixes, self.channel_mix = nn.Parameter(torch.rand(6, WIDTH)), nn.Parameter(torch.rand(WIDTH))
        self.receptance, self.key, self.value, self.output = (linear(WIDTH, WIDTH) for _ in range(4))
        self.decay, self.rate = low_rank(nn.Tanh()), low_rank(nn.Identity())
        self.residual = None if is_first else low_rank(nn.Identity())
        self.gate = nn.Sequential(linear(WIDTH, GATE_RANK), nn.Sigmoid(), linear(GATE_RANK, WIDTH))
        self.removal_scale, self.rate_blend, self.bonus = (nn.Parameter(torch.rand(WIDTH)) for _ in range(3))
        self.group_norm = nn.GroupNorm(HEADS, WIDTH, eps=64e-5)
        self.up, self.down = linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH)

    def forward(self, stream: Tensor, v_first: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        x = self.time_norm(stream)
        y, v_first, recurrent = self.time_mix(x, v_first, state[0], state[2])
        stream = stream + y
        z = self.channel_norm(stream)
        hidden = self.up(z.addcmul(to_previous(z, state[1]), self.channel_mix)).relu().square()
        return stream + self.down(hidden), v_first, (x[:, -1:].detach(), z[:, -1:].detach(), recurrent.detach())

    def time_mix(self, x: Tensor, v_first: Tensor, history: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        difference = to_previous(x, history)
        xr, xw, xk, xv, xa, xg = (x.addcmul(difference, mix) for mix in self.mixes)
        r, k, v = self.receptance(xr), self.key(xk), self.value(xv)
        w, rate = MIN_LOG_DECAY * self.decay(xw), self.rate(xa)
        if self.residual is None:
            v_first = v
        else:
            v = v.lerp(v_first, self.residual(xv))
        removal = functional.normalize(split_heads(k * self.removal_scale), dim=-1).flatten(2)
        k = k * (1 + (rate - 1) * self.rate_blend)
        inputs = [split_heads(x).transpose(1, 2) for x in (r, w, k, v, -removal, removal * rate)]
        o, state = wkv7(inputs, state, self.chunk)
        o = self.group_norm(o.transpose(1, 2).reshape(-1, WIDTH)).view_as(x)
        bonus = split_heads(r * k * self.bonus).sum(-1, keepdim=True) * split_heads(v)
        return self.output((o + bonus.flatten(2)) * self.gate(xg)), v_first, state


class Model(nn.Module):
    def __init__(self, chunk: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH))
        self.layers = nn.ModuleList(Layer(index == 0, chunk) for index in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, states: list[State]) -> tuple[Tensor, list[State]]:
        """Returns the loss of predicting each token but the first, and the final states."""
        stream = v_first = self.embedding(tokens[:, :-1])
        ends = []
        for layer, state in zip(self.layers, states, strict=True):
            stream, v_first, end = layer(stream, v_first, state)
            ends.append(end)
        return functional.cross_entropy(self.head(stream).flatten(0, 1), tokens[:, 1:].flatten()), ends


def time_steps(chunk: int, compiled: bool, runs: int) -> dict[str, float]:
    torch.manual_seed(0)
    model = Model(chunk)
    if compiled:
        model.compile(dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    history = torch.zeros(BATCH, 1, WIDTH)
    states = [(history.clone(), history.clone(), torch.zeros(BATCH, HEADS, HEAD_SIZE, HEAD_SIZE)) for _ in model.layers]
    warm_ups, times = 3, []
    for tokens in torch.randint(VOCABULARY, (warm_ups + runs, BATCH, CONTEXT + 1)):
        start = time.perf_counter()
        loss, states = model(tokens, states)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    step_s = statistics.median(times[warm_ups:])
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "step_ms": round(step_s * 1e3, 2),
        "tokens_per_s": round(BATCH * CONTEXT / step_s),
        "last_loss": round(loss.item(), 5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chunk", type=int, nargs="+", default=[1, 16, 32, 64], help="chunk lengths to try")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, which needs a C++ compiler")
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    if min(*options.chunk, options.runs) < 1:
        parser.error("--chunk and --runs need to be positive")
    if hasattr(os, "sched_getaffinity"):
        torch.set_num_threads(len(os.sched_getaffinity(0)))

    for chunk in options.chunk:
        row = {"peer": f"torch {torch.__version__}", "threads": torch.get_num_threads(), "chunk": chunk}
        figures = time_steps(chunk, options.compile, options.runs)
        print(json.dumps(row | {"compiled": options.compile} | figures), flush=True)


if __name__ == "__main__":
    main()
