#!/usr/bin/env python3
"""Writes the text and the tokens that transformers gives for folders whose tokenizer files say several things.

    scripts/tokenize_folders.py > tests/suite/data/samples/folders.jsonl

Run it from the repository's root.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

SAMPLES = Path("tests/suite/data/samples")
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ image_token }}{{ eos_token }}"
MESSAGE = " Anne <tool> and <pad>  was <s>Sir</s> Walter <think> <img>"
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|stop|>"}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
NUMBERED = {
    "259": {"content": "<s>", "lstrip": True, "normalized": False, "special": True},
    "262": {"content": "<tool>", "rstrip": True, "normalized": False, "special": False},
    "263": {"content": "<img>", "special": True},
}
FOLDERS: list[tuple[str, dict[str, Any]]] = [
    ("byte-level.json", {CONFIG: PLAIN}),
    ("byte-level.json", {CONFIG: {**PLAIN, "added_tokens_decoder": NUMBERED}, MAP: {"bos_token": "<s>"}}),
    ("byte-level.json", {CONFIG: {**PLAIN, "pad_token": "<pad>", "additional_special_tokens": ["<tool>"]}}),
    ("byte-level.json", {CONFIG: {**PLAIN, "extra_special_tokens": {"image_token": "<img>"}}}),
    ("byte-level.json", {CONFIG: PLAIN, MAP: {"eos_token": "<|open|>", "pad_token": {"content": "<pad>", "rstrip": True}}}),
    ("byte-level.json", {CONFIG: PLAIN, MAP: {"additional_special_tokens": ["<img>"]}, ADDED: {"<tool>": 262}}),
    ("byte-level.json", {CONFIG: {**PLAIN, "split_special_tokens": True}}),
    ("byte-level.json", {CONFIG: {**PLAIN, "tokenizer_class": "GPT2TokenizerFast", "bos_token": "<s>", "add_prefix_space": True}}),
    ("llama-like.json", {CONFIG: {**LLAMA, "tokenizer_class": "PreTrainedTokenizerFast"}}),
    ("llama-like.json", {CONFIG: LLAMA}),
    ("llama-like.json", {CONFIG: {**LLAMA, "legacy": True}}),
    ("llama-like.json", {CONFIG: {**LLAMA, "legacy": True, "add_prefix_space": False}}),
]


def tokenize(sample: str, files: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(SAMPLES / sample, Path(folder) / "tokenizer.json")
        for name, contents in files.items():
            (Path(folder) / name).write_text(json.dumps(contents))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": MESSAGE}]
    return {
        "sample": sample,
        "files": files,
        "template": TEMPLATE,
        "message": MESSAGE,
        "text": tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, tokenize=False),
        "tokens": tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, return_dict=False),
        "end_token": tokenizer.eos_token_id,
    }


if __name__ == "__main__":
    for sample, files in FOLDERS:
        print(json.dumps(tokenize(sample, files)))
