"""A spec that was written for versions 1 and 2, as one for today. Importing this needs no torch.

Those versions took one outer step a round, and kept what a codec lost for the next round. Their
outer settings would overshoot when a fragment syncs every few steps, so they give way to today's.
The inner rate stays: Muon, AdamW and the linear rule all move a tensor by about 0.2 of the rate.
"""

import copy

from protocol.spec import LATEST_VERSION, RunSpec
from protocol.spec.signed import Document
from protocol.update.config import OWN_LOOP, PLAIN_MEAN

_GONE = {
    "update": ("codec", "k", "feedback_decay", "mean", "unsent", "orthogonalise"),
    "incentives": (
        "audit_rows",
        "receipt_rows",
        "receipt_cosine",
        "false_receipt_cost",
        "doubt_limit",
    ),
    "publish": ("keep_contributions",),
}
_TUNING = ("bits", "result_bits", "result_norm", "outer_rate", "outer_momentum", "lookahead")
_OLD_RESULT_BITS = 4


def has_old_version(document: Document) -> bool:
    return str(document.get("version")) in ("1", "2")


def upgrade_spec(document: Document) -> tuple[Document, str]:
    """The document for today, and what was changed, which is nothing for a current one."""
    new = copy.deepcopy(document)
    gone = [
        f"{name}.{key}"
        for name, keys in _GONE.items()
        for key in keys
        if _section(new, name).pop(key, ...) is not ...
    ]
    said = [f"dropped {', '.join(gone)}"] if gone else []
    if has_old_version(document):
        said.insert(0, f"version {document['version']} is now {LATEST_VERSION}")
        new["version"] = LATEST_VERSION
    if has_old_version(document) or (gone and "version" not in document):
        said += _retune(new, was_sparse=_section(document, "update").get("codec") == "sparse")
    return new, "; ".join(said)


def is_same_run(written: RunSpec, earlier: RunSpec) -> bool:
    """Whether an owner's file is the one that an earlier release launched a run from.

    That release's record of it has other keys, so we go by what no launch or upgrade changes.
    """
    inner = {"learning_rate", "batch_size", "sequence_length"}
    keys: dict[str, bool | set[str]] = {
        "name": True,
        "seed": True,
        "rounds": True,
        "schedule": True,
        "inner": inner,
    }
    ours, theirs = (spec.model_dump(include=keys) for spec in (written, earlier))
    return ours == theirs and written.model.items() <= earlier.model.items()


def _retune(document: Document, *, was_sparse: bool) -> list[str]:
    update, inner = _section(document, "update"), _section(document, "inner")
    is_custom = _section(document, "model").get("model_type") == "custom"
    is_plain_mean = update.get("outer_momentum") == 0 and not was_sparse
    has_few_bits = was_sparse or update.get("bits", 2) in (1, 2)
    said = []
    if (was_sparse or "optimizer" not in inner) and inner.pop("muon_momentum", ...) is not ...:
        said.append("dropped inner.muon_momentum")
    # Without an error buffer, only the linear step rounds well to one or two bits.
    if is_custom or (has_few_bits and inner.get("optimizer") in ("muon", "adamw")):
        preset = PLAIN_MEAN if is_custom and is_plain_mean else OWN_LOOP
        document["update"] = update | {key: getattr(preset, key) for key in _TUNING}
        return [*said, "update has today's bits and outer step for its optimizer"]
    stale = ["outer_rate", "result_norm", *["outer_momentum"] * (not is_plain_mean)]
    if was_sparse:  # its bits were for a few large values, and an error buffer did momentum's work
        stale += ["bits", "result_bits"]
    elif update.get("result_bits") == _OLD_RESULT_BITS and has_few_bits:
        stale.append("result_bits")
    reset = [f"update.{key}" for key in stale if update.pop(key, ...) is not ...]
    said += [f"today's defaults for {', '.join(reset)}"] if reset else []
    if "optimizer" not in inner:
        said.append("the optimizer, which was muon by default, is kron at the same rate")
    return said


def _section(document: Document, name: str) -> Document:
    """Leaves a section that is not a mapping alone, so that the spec's validation reports it."""
    section = document.get(name)
    return section if isinstance(section, dict) else {}
