"""What a round's receipt scores show: a pure function of them and of the run spec."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from protocol.messages import ReceiptCheck
from protocol.messages.report import MAX_NAMED_ROWS
from validator.auditing.receipt_aspects import OF_ROWS, OF_STEPS, TESTS, Aspect, Showing, compare
from validator.auditing.receipt_sample import CHANCE, SHOWN, Sample
from validator.auditing.receipt_scores import RowScore

LEAST_ROWS = 8
LEAST_TOKENS = 1500
"""In a sample whose rows may count against its miner together, where they could not one by one."""
FAILING, FAILING_ROWS = 0.1, 6
"""So large a share, and so many rows, make a miner's receipts false."""
ERRORS = 3.5
"""The standard errors at which an aspect refutes them. From one on, a miner is in doubt."""
WITNESSES = 0.25
"""The share of the members that must meet a standard before anybody fails by it: where hardly
anybody's receipts hold, the fault may be ours."""
WITNESS_LEAD = 2.5
"""A miner that claims over this many times as much as the witnesses drifts much further than they.
It is not paid for what does not match, but neither is it barred."""


class Refutation(NamedTuple):
    fault: str
    rows: Sequence[RowScore]
    standard: Callable[[Sample], bool]
    """What the witnesses meet."""


def unchecked(hotkey: str, why: str) -> ReceiptCheck:
    return ReceiptCheck(hotkey=hotkey, outcome="unproven", reason=f"it was not checked: {why}")


class Grading:
    """A miner that is refuted sets no standard for the tests that follow."""

    def __init__(self, samples: Mapping[str, Sample]) -> None:
        self._samples = samples
        self._refuted = {
            key: found for key, each in samples.items() if (found := self._refute_alone(each))
        }
        self._of_rows = self._compare(OF_ROWS)
        self._of_steps = self._compare(OF_STEPS)

    def doubted(self) -> list[str]:
        """Those who call for a second look; first those who would lose the most without one."""
        return [each.hotkey for each in sorted(self._by_first_look(), key=lambda each: each.paid)]

    def checks(self) -> list[ReceiptCheck]:
        hasty = {each.hotkey: each for each in self._by_first_look()}
        return [hasty.get(key) or self._check(key, each) for key, each in self._samples.items()]

    def _by_first_look(self) -> Iterator[ReceiptCheck]:
        """For those in doubt. It costs pay, or a busy validator would pay every cheat in full. But
        it neither proves nor bars."""
        if doubted := [key for key in self._samples if self._is_in_doubt(key)]:
            samples = {key: replace(each, is_whole=True) for key, each in self._samples.items()}
            as_final = Grading(samples)
            for key in doubted:
                check = as_final._check(key, samples[key])
                reason = f"{check.reason}; it was in doubt, and got no second look"
                yield check.model_copy(update={"outcome": "unproven", "reason": reason})

    def _is_met(self, standard: Callable[[Sample], bool], least_claim: float = 0) -> bool:
        everyone = self._samples.values()
        met = sum(standard(each) for each in everyone if each.tokens >= least_claim)
        return met >= WITNESSES * len(everyone)

    def _false_rows(self, sample: Sample) -> list[RowScore]:
        is_final = sample.is_whole and len(sample.scores) >= LEAST_ROWS
        return sample.false if is_final and self._is_met(Sample.holds) else []

    def _is_sure(self, sample: Sample) -> bool:
        tokens = sum(each.tokens for each in sample.scores)
        is_ample = len(sample.scores) >= LEAST_ROWS and tokens >= LEAST_TOKENS
        return sample.is_whole and is_ample and self._is_met(Sample.shows_work)

    def _refute_alone(self, sample: Sample) -> Refutation | None:
        if sample.median < CHANCE and self._is_sure(sample):
            guessed = [each for each in sample.scores if each.cosine - sample.control < SHOWN]
            return Refutation("are no better than guesses", guessed, Sample.shows_work)
        false = self._false_rows(sample)
        if len(false) >= max(FAILING * len(sample.drawn), FAILING_ROWS):
            return Refutation("are false", false, Sample.holds)
        return None

    def _compare(self, aspects: Sequence[Aspect]) -> dict[str, list[Showing]]:
        """Again while that refutes somebody, since many cheaters blur the standard."""
        witnesses = [key for key in self._samples if key not in self._refuted]
        found = compare(aspects, self._samples, witnesses)
        refuted = {}
        for key in witnesses:
            worst = max(found[key], key=lambda each: each.errors, default=None)
            if worst and worst.errors > ERRORS and self._is_sure(self._samples[key]):
                refuted[key] = Refutation(worst.fault, worst.missed, Sample.shows_work)
        if not refuted or len(witnesses) - len(refuted) < WITNESSES * len(self._samples):
            return found
        self._refuted |= refuted
        return self._compare(aspects)

    def _is_in_doubt(self, key: str) -> bool:
        sample, showings = self._samples[key], (*self._of_rows[key], *self._of_steps[key])
        return not sample.is_whole and (sample.is_odd or any(e.errors > 1 for e in showings))

    def _check(self, key: str, sample: Sample) -> ReceiptCheck:
        rows, refutation = len(sample.drawn), self._refuted.get(key)
        false = refutation.rows if refutation else self._false_rows(sample)
        outcome: Literal["proven", "unproven", "false"]
        if refutation:
            paid, outcome = 0.0, "false"
            reason = f"its receipts for {len(false)} of {rows} rows {refutation.fault}"
            if not self._is_met(refutation.standard, sample.tokens / WITNESS_LEAD):
                outcome = "unproven"
                reason += "; it claims far more than most, and may only have drifted"
        else:
            paid = max(1 - sample.config.false_receipt_cost * sample.excess, 0) if false else 1
            held = f"its receipts for {rows - len(false)} of {rows} rows hold"
            gap = self._gap(key, len(false), held)
            outcome, reason = ("unproven", gap) if gap else ("proven", held)
        return ReceiptCheck(
            hotkey=key,
            outcome=outcome,
            reason=reason,
            rows=rows,
            cosine=round(sample.cosine, 4),
            trace=round(sample.trace, 4),
            false=len(false),
            false_rows=tuple(each.row for each in false[:MAX_NAMED_ROWS]),
            paid=paid,
        )

    def _gap(self, key: str, false: int, held: str) -> str | None:
        """Why receipts that are not refuted are no proof either."""
        sample, showings = self._samples[key], (*self._of_rows[key], *self._of_steps[key])
        if not sample.is_clear:
            return "its weights had drifted too far from ours to judge single rows"
        if len(sample.scores) < LEAST_ROWS:
            return f"only {len(sample.scores)} of its rows could be judged"
        if len(sample.false) > false and not sample.holds():
            return "some rows do not match, but neither do those of miners like it"
        if len(showings) < TESTS or any(each.errors > 1 for each in showings):
            return f"{held}, but too faintly to judge every part of its work"
        return None
