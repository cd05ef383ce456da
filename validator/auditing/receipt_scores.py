"""How closely a miner's receipts match the validator's own pass over the same rows."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from protocol.messages import ClaimedRow
from protocol.training import receipts
from protocol.training.config import RECEIPT_BYTES, STEP_RECEIPT_BITS
from protocol.training.data.batch import loss_mask
from protocol.training.data.pages import Corpus, Place
from protocol.training.evaluator import Evaluator
from protocol.update.rule import UpdateRule
from validator.measuring.inputs import Claim
from validator.measuring.sampling import distinct_draws


class Question(NamedTuple):
    """One claimed row, and what its miner committed to."""

    row: ClaimedRow
    step: int
    """Its page's place in the claim."""
    place: Place
    salt: str
    receipts: bytes
    """The row's, and then its step's."""


class RowScore(NamedTuple):
    row: ClaimedRow
    step: int
    cosine: float
    quarters: tuple[float | None, ...]
    """The same for each quarter of the row; none for one that has few trained tokens."""
    tokens: float
    """About how many of its tokens have a gradient."""
    control: float = 0.0
    """The cosine with another row. Chats share a template, so theirs is above 0."""
    traces: tuple[float, float] | None = None
    """How much more of the row's weight gradients is in its step's receipt than in other steps', in
    the earlier and in the later layers; none if all the rows drawn are of one step."""

    @property
    def weakest(self) -> float:
        return min(each for each in self.quarters if each is not None)


def questions(
    corpus: Corpus, hotkey: str, claims: Sequence[Claim], committed: bytes, entropy: str, count: int
) -> list[Question]:
    """So many distinct rows. A larger count begins with the rows of a smaller one."""
    ends, found = list(accumulate(claim.pages * corpus.batch_size for claim in claims)), []
    page_bytes = corpus.batch_size * RECEIPT_BYTES + STEP_RECEIPT_BITS // 8
    for pick in distinct_draws(count, ends[-1], "receipt", entropy, hotkey):
        index = bisect_right(ends, pick)
        claim = claims[index]
        page, row = divmod(pick - (ends[index - 1] if index else 0), corpus.batch_size)
        step = pick // corpus.batch_size
        of_page = committed[step * page_bytes : (step + 1) * page_bytes].ljust(page_bytes, b"\0")
        found.append(
            Question(
                ClaimedRow(block=claim.block, page=page, row=row),
                step,
                corpus.places(hotkey, claim.block, claim.block_hash, page, claim.rows)[row],
                receipts.salt_of(hotkey, claim.block_hash),
                of_page[row * RECEIPT_BYTES :][:RECEIPT_BYTES] + of_page[-STEP_RECEIPT_BITS // 8 :],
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
    if not asked:
        return []
    has_mask, passes = not loss_mask(rows).all(), []
    for n, row in enumerate(rows):  # Under a mask, each is the control for the one before it.
        passes.append(evaluator.sketches(row, [asked[n].salt, *[asked[n - 1].salt] * has_mask]))
    inputs, weights = map(torch.stack, zip(*passes, strict=True))
    opened = (receipts.unpack(each.receipts) for each in asked)
    of_rows, of_steps = map(torch.stack, zip(*opened, strict=True))
    signs, own, others = of_rows[:, 0], inputs[:, 0], inputs[:, -1].roll(-1, 0)
    cosines = receipts.cosines(signs.flatten(1), own.flatten(1))
    controls = receipts.cosines(signs.flatten(1), others.flatten(1)) * (has_mask and len(asked) > 1)
    tokens = own.square().sum((1, 2))  # A sketch keeps lengths, and each token's is 1.
    traces = _traces(asked, of_steps[:, : weights.shape[1]], weights)
    return [
        RowScore(
            question.row,
            question.step,
            float(cosines[n]),
            _quarters(signs[n], own[n]),
            float(tokens[n]),
            float(controls[n]),
            traces[n],
        )
        for n, question in enumerate(asked)
        if tokens[n]
    ]


def _quarters(signs: Tensor, sketches: Tensor) -> tuple[float | None, ...]:
    sizes = sketches.abs().sum(-1)
    pairs = zip(receipts.cosines(signs, sketches).tolist(), sizes >= sizes.max() / 2, strict=True)
    return tuple(cosine if is_full else None for cosine, is_full in pairs)


def _traces(
    asked: Sequence[Question], signs: Tensor, sketches: Tensor
) -> list[tuple[float, float] | None]:
    """All rows' gradients have much in common. So each receipt is tried on the other steps' rows,
    and each row on their receipts, and what those score is taken off."""
    steps = torch.tensor([(each.row.block, each.row.page) for each in asked])
    apart = (steps[:, None] != steps[None]).any(-1).float()
    if not apart.any() or sketches.shape[1] < 2:
        return [None] * len(asked)
    halves = []
    for half, sketch in zip(signs.chunk(2, 1), sketches.chunk(2, 1), strict=True):
        table = half @ sketch.T / sketch.abs().sum(1).clamp_min(1)
        crossed = table * apart
        usual = (crossed.sum(0) + crossed.sum(1)) / apart.sum(0) - crossed.sum() / apart.sum()
        halves.append((table.diagonal() - usual).clamp(-1, 1).tolist())
    return list(zip(*halves, strict=True))
