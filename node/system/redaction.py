"""The last defence for secrets: every log line, error and API answer passes through here."""

import os
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "[redacted]"

_SECRET_VARIABLE = re.compile(
    r"(^|_)(TOKEN|SECRET|MNEMONIC|PASSWORD|SEED|(API|PRIVATE)_KEY)$|^SWARM_(HOTKEY|JOIN)$"
)
_SHORTEST_SECRET = 8
# No mnemonic holds these words, and hardly a sentence gets through twelve without one of them.
_WORD = r"(?!(?:the|and|for|not|its|was|are|has|but|with|from|than|our)\b)[a-z]{3,8}"
_LABEL = r"secret_?(?:phrase|seed|key)?|private_?key|mnemonic|password|api_?key|token|signature"
_PATTERNS = [
    (re.compile(pattern, flags), replacement)
    for pattern, flags, replacement in (
        (r"\b(?:hf|wandb_v1)_\w{20,}", 0, HIDDEN),
        (r"swarm[0-9]+_[0-9A-Za-z]{20,}", 0, HIDDEN),
        (r"\b0x[0-9a-fA-F]{64,}", 0, HIDDEN),
        (rf"\b{_WORD}(?:\s+{_WORD}){{11,}}\b", 0, HIDDEN),
        (r"\b(Bearer )[\w.~+/=-]{8,}", 0, rf"\1{HIDDEN}"),
        (r"(://)[^\s/@]{1,256}@", 0, rf"\1{HIDDEN}@"),
        (rf"""((?:{_LABEL})["']\s*:\s*["'])[^"']+""", re.IGNORECASE, rf"\1{HIDDEN}"),
        (rf"""((?:{_LABEL}|[?&]key)=["']?)[^\s&"']+""", re.IGNORECASE, rf"\1{HIDDEN}"),
    )
]

_kept: set[str] = set()


def keep_secret(secret: str) -> None:
    """Also redact this secret, which no pattern would match and no variable holds."""
    _kept.add(secret.strip())


def redact(text: str) -> str:
    return _redact(text, _known_secrets())


def redact_json(value: Any) -> Any:
    """Redacts each string on its own, so that no match can swallow the JSON's punctuation."""
    secrets = _known_secrets()

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [clean(each) for each in item]
        return _redact(item, secrets) if isinstance(item, str) else item

    return clean(value)


def _known_secrets() -> list[str]:
    named = (value.strip() for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    secrets = (each for each in (*named, *_kept) if len(each) >= _SHORTEST_SECRET)
    return sorted(secrets, key=len, reverse=True)


def _redact(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return text
