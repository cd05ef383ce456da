"""A run's corpus at its launch: prepared, checked against the model, and packed into its rows."""

import logging
from pathlib import Path

from node.owner.data.folder import is_prepared, read_manifest
from node.owner.data.packing import pack
from node.owner.data.prepare import prepare
from node.owner.data.resume import read_counts
from node.owner.data.stdlib import prepare_stdlib
from node.owner.data.summary import warnings
from protocol.base.errors import InvalidError, OperatorError
from protocol.spec import RunSpec
from protocol.training.data.deck import count_rows
from protocol.training.data.pages import Corpus
from protocol.training.model.causal_lm import check_fits, parse_config
from protocol.training.model.probes import keeps_examples_apart

log = logging.getLogger(__name__)

STEPS_A_BLOCK = 12
"""One a second, which is about a GPU's pace on the batches that `node plan` chooses."""


def prepare_data(spec: RunSpec, scratch: Path) -> Path:
    """The folder of the shards that the run's peers will read."""
    path, tokenizer = spec.data.path, spec.data.tokenizer or spec.start_from
    folder = scratch / "data"
    if path is None:
        prepare_stdlib(folder, tokenizer=tokenizer)
    elif is_prepared(Path(path)):
        folder = Path(path)
    else:
        prepare([path], folder, tokenizer=tokenizer, overwrite=True)
        for warning in warnings(read_counts(folder), []):
            log.warning("%s: %s (That flag is one of `node data prepare`.)", path, warning)
    manifest = read_manifest(folder)
    check_fits(parse_config(spec.model), spec.inner.sequence_length, manifest.vocab_size)
    try:
        for shard in manifest.shards:
            shard.verify(folder / shard.file)
    except (InvalidError, FileNotFoundError) as error:
        raise OperatorError(f"{folder} is damaged ({error}); prepare the data again") from None
    if manifest.examples:
        folder = _packed(spec, folder, scratch / "packed")
    open_folder(spec, folder).held_out(1)
    tokens = sum(shard.tokens for shard in read_manifest(folder).train)
    if path and (warning := weak_audits(spec, tokens)):
        log.warning("%s", warning)
    return folder


def open_folder(spec: RunSpec, folder: Path) -> Corpus:
    return Corpus(
        read_manifest(folder),
        lambda shard: folder / shard.file,
        seed=spec.seed,
        batch_size=spec.inner.batch_size,
        sequence_length=spec.inner.sequence_length,
    )


def train_rows(spec: RunSpec, folder: Path) -> int:
    return count_rows(read_manifest(folder).train, spec.inner.sequence_length + 1)


def weak_audits(spec: RunSpec, corpus_tokens: int) -> str:
    """A warning if rows repeat so soon that a miner could pass off earlier work as new."""
    a_round = spec.roster.seats * spec.blocks_per_round * STEPS_A_BLOCK * spec.inner.page_tokens
    rounds = min(spec.incentives.memory_rounds, spec.rounds or spec.incentives.memory_rounds)
    if not spec.incentives.audits or corpus_tokens >= rounds * a_round:
        return ""
    return (
        f"a corpus this small weakens the audits: it has {corpus_tokens:,} tokens, and "
        f"{spec.roster.seats} miners that take a step a second read {a_round:,} in a round. The "
        "same rows come round again, so a miner can pass off earlier work, or others', as its own; "
        "add data, or admit only miners whom you trust"
    )


def _packed(spec: RunSpec, folder: Path, out: Path) -> Path:
    length, apart = spec.inner.sequence_length, keeps_examples_apart(parse_config(spec.model))
    counts = pack(folder, out, length + 1, one_a_row=not apart)
    if not apart:
        log.warning(
            "%s lets packed examples see each other, so each gets a row of its own",
            spec.model["model_type"],
        )
    if counts.too_long:
        log.warning(
            "%s of %s examples are too long for a sequence_length of %d, and are left out; raise "
            "it to keep them",
            *(f"{counts.too_long:,}", f"{counts.examples:,}", length),
        )
    padding = counts.padding / (counts.tokens + counts.padding)
    log.info("packed the examples in rows of %d, with %.1f%% of padding", length, 100 * padding)
    return out
