"""How closely a miner's receipts match the validator's own pass over the same rows."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from protocol.messages import ClaimedRow
from protocol.training import receipts
from protocol.training.config import RECEIPT_BYTES
from protocol.training.data.batch import loss_mask
from protocol.training.data.pages import Corpus, Place
from protocol.training.evaluator import Evaluator
from protocol.update.rule import UpdateRule
from validator.measuring.inputs import Claim
from validator.measuring.sampling import distinct_draws


class Question(NamedTuple):
    """One claimed row, and what its miner committed to."""

    row: ClaimedRow
    place: Place
    salt: str
    receipt: bytes


class RowScore(NamedTuple):
    row: ClaimedRow
    cosine: float
    weakest: float
    """The lowest cosine of a quarter, among those that have trained tokens enough."""
    shortcut: float
    """The cosine with a pass through half of the layers."""
    tokens: float
    """About how many of its tokens have a gradient."""
    control: float = 0.0
    """The mean cosine with the other rows. Chats share a template, so theirs is above 0."""


def questions(
    corpus: Corpus, hotkey: str, claims: Sequence[Claim], committed: bytes, entropy: str, count: int
) -> list[Question]:
    """So many distinct rows. A larger count begins with the rows of a smaller one."""
    ends, found = list(accumulate(claim.pages * corpus.batch_size for claim in claims)), []
    for pick in distinct_draws(count, ends[-1], "receipt", entropy, hotkey):
        index = bisect_right(ends, pick)
        claim = claims[index]
        page, row = divmod(pick - (ends[index - 1] if index else 0), corpus.batch_size)
        found.append(
            Question(
                ClaimedRow(block=claim.block, page=page, row=row),
                corpus.places(hotkey, claim.block, claim.block_hash, page)[row],
                receipts.salt_of(hotkey, claim.block_hash),
                committed[pick * RECEIPT_BYTES : (pick + 1) * RECEIPT_BYTES].ljust(
                    RECEIPT_BYTES, b"\0"
                ),
            )
        )
    return found


def load_midpoint(
    rule: UpdateRule, evaluator: Evaluator, index: int, before: bytes, after: bytes
) -> None:
    """One part, from its pieces. Nobody else knows a miner's weights. Half-way through the round's
    outer step is the nearest that every validator can get with no download."""
    old, new = (rule.open_piece(index, piece)[0] for piece in (before, after))
    evaluator.load_span(rule.layout.span(index), old.lerp_(new, 0.5))


def score(evaluator: Evaluator, asked: Sequence[Question], rows: Tensor) -> list[RowScore]:
    """With the weights that the evaluator holds. A row with no gradient has no score."""
    scores: list[RowScore] = []
    by_salt = sorted(range(len(asked)), key=lambda n: asked[n].salt)
    for _, group in groupby(by_salt, lambda n: asked[n].salt):
        places = list(group)
        scores += _score(evaluator, [asked[n] for n in places], rows[places])
    return scores


def _score(evaluator: Evaluator, asked: Sequence[Question], rows: Tensor) -> Iterator[RowScore]:
    signs = receipts.unpack(b"".join(each.receipt for each in asked))
    whole = evaluator.sketches(rows, asked[0].salt)
    with receipts.half_depth(evaluator.network.blocks):
        halved = evaluator.sketches(rows, asked[0].salt)
    sizes = whole.abs().sum(-1)
    is_full = sizes >= sizes.amax(1, keepdim=True) / 2
    figures = [
        receipts.cosines(signs.flatten(1), whole.flatten(1)),
        receipts.cosines(signs, whole).where(is_full, 1).amin(1),
        receipts.cosines(signs.flatten(1), halved.flatten(1)),
    ]
    tokens = whole.square().sum((1, 2)).tolist()  # A sketch keeps lengths, and each token's is 1.
    figures.append(_controls(signs.flatten(1), whole.flatten(1), rows))
    for question, found, count in zip(asked, torch.stack(figures, 1), tokens, strict=True):
        if count:
            cosine, weakest, shortcut, control = found.clamp(-1, 1).tolist()
            yield RowScore(question.row, cosine, weakest, shortcut, count, control)


def _controls(signs: Tensor, sketches: Tensor, rows: Tensor) -> Tensor:
    """What each receipt would score for a row that it was not made from. For text that is 0."""
    if loss_mask(rows).all():
        return torch.zeros(len(rows))
    crossed = receipts.cosines(signs[:, None], sketches[None]).fill_diagonal_(0)
    return crossed.sum(1) / max(len(rows) - 1, 1)
