#!/usr/bin/env python3
"""Writes what transformers makes of the test conversations with the chat templates in some folders.

    scripts/render_chats.py FOLDER... > rendered.jsonl
    RENDERED_CHATS=rendered.jsonl cargo test --test suite data::chat

Run it from the repository's root. A folder without a tokenizer.json gets the tests' own.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

SAMPLES = Path("tests/suite/data/samples")


def render(folder: Path) -> dict[str, Any]:
    own = folder / "tokenizer.json"
    file = own if own.exists() else SAMPLES / "llama-like.json"
    with tempfile.TemporaryDirectory() as copy:
        for source in [*folder.glob("*token*.json"), *folder.glob("chat_template.*")]:
            shutil.copyfile(source, Path(copy) / source.name)
        shutil.copyfile(file, Path(copy) / "tokenizer.json")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(copy)
    cases = []
    for line in (SAMPLES / "chat/conversations.jsonl").read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        asked = [{"role": turn["role"], "content": turn["content"]} for turn in record["messages"][:-1]]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        whole = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
        cases.append({"prompt": prompt, "prompt_tokens": tokens, "whole": whole})
    return {"folder": folder.as_posix(), "tokenizer": file.as_posix(), "cases": cases}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(json.dumps(render(Path(name))))
