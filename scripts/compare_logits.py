#!/usr/bin/env python3
"""Loads checkpoints in the libraries whose formats they have, and compares their logits with ours.

    cargo run --example export -- --model runs/books --out exported --logits logits.safetensors
    scripts/compare_logits.py logits.safetensors exported

A published checkpoint can be named as well as an export. Each is computed in f32, and fails if its
library finds a tensor missing or left over, or if a logit is off by more than the tolerance times
the largest. It needs torch and safetensors, and by format:

    mamba2, qwen3.5, granite, nemotron-h, falcon-h1, olmo-hybrid
                      transformers 5
    rwkv7             rwkv7-hf
    rwkv7-pth         rwkv
    gated-deltanet, kda, mamba3
                      flash-linear-attention, and --device cuda
    mamba-ssm         mamba-ssm, and --device cuda

With --adapter, peft loads that folder onto each checkpoint first.
"""

import argparse
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

FLA_CLASSES = {"gated_deltanet": "GatedDeltaNetForCausalLM", "kda": "KDAForCausalLM", "mamba3": "Mamba3ForCausalLM"}


def rwkv_logits(file: Path, ids: Tensor) -> Tensor:
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="0")
    from rwkv.model import RWKV

    # Importing it turns TF32 on.
    torch.backends.cuda.matmul.allow_tf32 = False
    model = RWKV(str(file.with_suffix("")), f"{ids.device} fp32")
    return model.forward(ids[0].tolist(), None, full_output=True)[0].unsqueeze(0)


def mamba_ssm_logits(folder: Path, ids: Tensor) -> Tensor:
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    return MambaLMHeadModel.from_pretrained(str(folder), device=ids.device, dtype=torch.float32)(ids).logits


def model_class(model_type: str, has_adapter: bool) -> Any:
    if model_type == "rwkv7":
        from rwkv7_hf import RWKV7ForCausalLM

        return RWKV7ForCausalLM
    if model_type in FLA_CLASSES:
        from fla import models

        return getattr(models, FLA_CLASSES[model_type])
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if model_type == "qwen3_5" and not has_adapter else AutoModelForCausalLM


def with_adapter(model: Any, adapter: Path) -> Any:
    from peft import PeftModel

    with warnings.catch_warnings():
        # That is all that PEFT does about a tensor that it misses.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(model, adapter)


def upstream_logits(checkpoint: Path, ids: Tensor, adapter: Path | None) -> Tensor:
    if checkpoint.is_file():
        return rwkv_logits(checkpoint, ids)
    if not (checkpoint / "config.json").exists():
        return rwkv_logits(checkpoint / "model.pth", ids)
    model_type = json.loads((checkpoint / "config.json").read_text()).get("model_type")
    if model_type is None:
        return mamba_ssm_logits(checkpoint, ids)
    auto_class = model_class(model_type, adapter is not None)
    model, report = auto_class.from_pretrained(checkpoint, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{checkpoint} does not load cleanly: {report}")
    if adapter is not None:
        model = with_adapter(model, adapter)
    return model.to(ids.device).eval()(input_ids=ids, use_cache=False).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logits", type=Path, help="what the export example's --logits wrote")
    parser.add_argument("checkpoints", type=Path, nargs="+", help="folders or .pth files")
    parser.add_argument("--adapter", type=Path, help="what --format peft wrote")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="default: %(default)s")
    options = parser.parse_args()

    ours = load_file(options.logits)
    ids, all_agree = ours["input_ids"].long().to(options.device), True
    for checkpoint in options.checkpoints:
        with torch.no_grad():
            theirs = upstream_logits(checkpoint, ids, options.adapter).float().cpu()
        if theirs.shape != ours["logits"].shape:
            sys.exit(f"{checkpoint} gives logits of {list(theirs.shape)}, not {list(ours['logits'].shape)}")
        error = ((theirs - ours["logits"]).abs().max() / theirs.abs().max()).item()
        agrees = error <= options.tolerance
        all_agree &= agrees
        print(f"{'ok  ' if agrees else 'FAIL'} {checkpoint}: off by {error:.1e} of the largest logit")
    sys.exit(0 if all_agree else 1)


if __name__ == "__main__":
    main()
