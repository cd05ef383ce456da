"""The keys beside a conversation's text: which take it out of the loss, and which we cannot read.

No key that could change what is trained is dropped in silence. One that we do not read is refused
if its name or its value says that it matters, passed over if it is plainly metadata, and otherwise
named in the summary.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from node.owner.data.chats.records import FORMS, BadRecordError, is_blank

SYSTEM_KEYS = ("system", "system_prompt", "system_message")
VARIABLE_KEYS = ("documents", "enable_thinking", "reasoning_effort")
"""Those of a record that go to the template as they are."""
REJECTED = re.compile(r"rejected(_(response|answer|completion|messages))?|response_rejected")

_SWITCHES = dict.fromkeys(
    (
        *("weight", "train", "training", "loss", "label", "kto_tag", "trainable", "train_on"),
        *("loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "has_loss", "compute_loss"),
        *("desirable", "is_desirable", "is_correct"),
    ),
    True,
) | dict.fromkeys(("masked", "no_loss", "ignore_loss"), False)
"""With the value of each that means: train on this."""
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_READ = {key for keys in FORMS.values() for key in keys} | {*SYSTEM_KEYS, *VARIABLE_KEYS}
_READ |= {"input", "context", "question", "history", "tools", "functions", "chat_template_kwargs"}

_MEDIA = re.compile(
    r"(image|img|picture|photo|audio|wav|video|media|attachment|inline_data)s?"
    r"(_(url|path|file|data|bytes|base64|name)s?)?(_?\d+)?"
)
_NOT_ANSWERS = ("analysis", "commentary", "reasoning", "thinking")
"""As a message's `channel` or `type`."""
_LOSS_WORDS = re.compile(
    r"(^|_)(loss|mask(s|ed)?|weights?|train(ed|able|ing)?)($|_)|^(ignored?|skip|excluded?)$"
)
_CONTENT = re.compile(
    r"(chat_|conversation_)?history|contexts?|inputs?|instructions?|prefix|suffix|refusal|"
    r"output|response|completion|"
    r"(complex_)?cot|chain_of_thought|think(ing)?|thoughts?|reasoning(_content|_details)?|"
    r"system(_?(prompt|message|instruction))?|tools?|functions?|(tool|function)_?(call|response)s?"
)
_METADATA = re.compile(
    r"(^|_)(ids?|uu?id|idx|index|hash|identifier|source|dataset|split|subset|category|topic|domain|"
    r"task|type|tags?|title|lang|language|country|state|license|url|model|generator|author|date|"
    r"time|timestamp|created|version|score|rating|quality|difficulty|length|count|num|tokens|"
    r"meta|metadata|header|toxic|redacted|moderation|annotations|finish|unnamed|level)($|_)|^text$|"
    r"^turn($|_)"
)
_PROSE = re.compile(r"_(text|description|prompt|instructions?|context|content)$")
"""`source` is metadata, and `source_text` is not."""


def matters(key: str) -> bool:
    """Whether the key's value is looked at. Of a table, only such columns are read."""
    name = _plain(key)
    patterns = (_MEDIA.fullmatch, _CONTENT.fullmatch, _LOSS_WORDS.search, REJECTED.fullmatch)
    known = (*_READ, *_SWITCHES, "meta", "metadata")
    return name in known or any(fits(name) for fits in patterns)


def flag(value: object) -> bool | None:
    """True or false, as JSON, Python or a spreadsheet spells it."""
    if not isinstance(value, str | int | float):
        return None
    text = str(value).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return _FLAGS.get(text)


def take_switches(values: dict[str, Any], owner: str) -> bool | None:
    """Removes the keys that say whether to train on this, and gives what they say, if anything."""
    said = []
    for key in [key for key in values if _plain(key) in _SWITCHES]:
        if (value := flag(values[key])) is None:
            if key == "label" and owner == "it" and _is_class(values[key]):
                continue
            raise BadRecordError(
                f"{owner} has {key!r}: {str(values[key])[:40]}, but a loss can only be on or off",
                f"write true or false, or {ignoring(key)}",
            )
        said.append(value == _SWITCHES[_plain(key)])
        del values[key]
    return all(said) if said else None


def is_unwanted(values: dict[str, Any]) -> bool:
    """Whether a whole record is switched off. Its `label` may be a class, and its `loss` a
    measurement."""
    label = str(values.get("label")).strip()
    if flag(label) is False and not label.isalpha():
        raise BadRecordError(
            f"its 'label' is {label}, which may mark a bad answer or name a class",
            f"write false for a bad answer, or {ignoring('label')}",
        )
    if (
        re.fullmatch(r"\d+\.\d+|\d(\.\d+)?e-\d+", str(values.get("loss")))
        and flag(values["loss"]) is None
    ):
        del values["loss"]
    return take_switches(values, "it") is False


def _is_class(label: object) -> bool:
    bad = ("-1", "bad", "wrong", "undesirable", "rejected", "incorrect")
    return str(label).strip().lower() not in bad


def refuse_media(names: Iterable[str], owner: str) -> None:
    for name in names:
        if found := _MEDIA.fullmatch(_plain(name).removeprefix("input_")):
            kinds = {"audio": "audio", "wav": "audio", "video": "a video"}
            kinds |= dict.fromkeys(("media", "attachment", "inline_data"), "an image or a file")
            kind = kinds.get(found[1], "an image")
            raise BadRecordError(
                f"{owner} has {kind} ({name!r}), and only text can be trained",
                f"remove the record, or if its text stands alone, {ignoring(name)}"
                if owner == "it"
                else "remove the record",
            )


def unread(values: dict[str, Any], owner: str, texts: list[str], *, is_answer: bool) -> set[str]:
    """Of keys that nothing reads, those to name in the summary. `texts` is what we did read."""
    found = set()
    for key, value in values.items():
        name = _plain(key)
        is_text = isinstance(value, str)
        if is_text and " " in value and any(value.strip() in each for each in texts):
            continue  # A copy of what was read.
        is_metadata = bool(_METADATA.search(name)) and not _PROSE.search(name)
        is_switch, is_nested = flag(value) is not None, isinstance(value, list | dict)
        if _CONTENT.fullmatch(name):
            # A single word, as in `reasoning: "on"`, describes the record, and is no part of it.
            is_suspect = is_nested or (is_text and len(value.split(None, 1)) > 1)
        elif (word := _LOSS_WORDS.search(name)) and value is not ...:
            is_suspect = is_switch or is_nested or not (is_metadata or (is_text and word.start()))
        elif isinstance(value, dict):
            is_suspect = any(_switches_off(*pair) for pair in value.items())
        else:
            is_suspect = is_answer and (value in _NOT_ANSWERS or (is_switch and not is_metadata))
        if is_suspect:
            raise BadRecordError(
                f"{owner} has the key {key[:40]!r}, which we do not read there, and which may "
                "change what is trained",
                f"use the keys in docs/data.md, or {ignoring(key[:40])}",
            )
        if name and not is_metadata:
            found.add(key.strip()[:40])
    return found


def _switches_off(key: str, value: object) -> bool:
    """Whether a key of the metadata turns training off. There a label of 0 is only a class."""
    name = _plain(key)
    is_class = name == "label" and not isinstance(value, bool)
    return name in _SWITCHES and not is_class and flag(value) is (not _SWITCHES[name])


def present(values: dict[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    """In a table, each record and message has the keys of all the others, as nulls."""
    return {key: each for key, each in values.items() if not is_blank(each) and key not in ignored}


def ignoring(key: str) -> str:
    return f"prepare with --ignore-keys {key}"


@lru_cache(1024)
def _plain(key: str) -> str:
    """In snake case, however it was typed."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", key[:100]).strip("_").lower()
