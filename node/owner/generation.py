"""A model's `generation_config.json`: how it samples, and at which tokens it stops."""

import json
from pathlib import Path
from typing import Any

from node.owner.documents import read_document
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically

GENERATION_FILE = "generation_config.json"
_ENDS = "eos_token_id"


def read_generation(folder: Path) -> dict[str, Any]:
    """As in transformers, a model without the file has the special tokens of its config."""
    if (file := folder / GENERATION_FILE).is_file():
        settings = _read(file)
        settings.pop("_from_model_config", None)  # With it, a reader may prefer `config.json`.
    elif (file := folder / "config.json").is_file():
        config = _read(file)
        sections = (config.get("text_config") or {}, config)
        keys = ("bos_token_id", _ENDS, "pad_token_id")
        settings = {k: each[k] for each in sections for k in keys if each.get(k) is not None}
    else:
        return {}
    if not all(type(token) is int for token in stop_tokens(settings)):
        raise OperatorError(f"{file}: {_ENDS} should be a token's id or a list of ids; correct it")
    return settings


def stop_tokens(settings: dict[str, Any]) -> list[int]:
    ends = settings.get(_ENDS)
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def write_stop_tokens(folder: Path, tokens: list[int]) -> None:
    if tokens:
        settings = {_ENDS: list(dict.fromkeys(tokens))}
        write_atomically(folder / GENERATION_FILE, json.dumps(settings).encode())


def encode_generation(settings: dict[str, Any]) -> bytes:
    return f"{json.dumps(settings, indent=2)}\n".encode()


def tuned_generation(base: Path, tokenizer: Path) -> dict[str, Any]:
    """The base's settings, which also stop where the prepared data ends a turn."""
    settings = read_generation(base)
    ends = list(dict.fromkeys(stop_tokens(settings) + stop_tokens(read_generation(tokenizer))))
    return settings | {_ENDS: ends} if ends else settings


def _read(file: Path) -> dict[str, Any]:
    if not isinstance(document := read_document(file), dict):
        raise OperatorError(f"{file} should hold one JSON object; correct it, or remove it")
    return document
