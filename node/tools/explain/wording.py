"""An explanation as sections of labelled sentences."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from node.tools.explain.explanation import Explanation, Judged

Row = tuple[str, str]

_OUTCOMES = {"passed": "passed", "inconclusive": "not cleared", "failed": "FAILED"}


def sections(explanation: Explanation) -> dict[str, list[Row]]:
    rounds, others = explanation.rounds, explanation.other_validators
    disputes = [
        f"Validator {each.validator} finds round {each.round}'s seal wrong: {dispute}."
        for each in (*rounds, *others)
        for dispute in each.disputes
    ]
    everything = {
        "Share": [("", sentence) for sentence in explanation.pay],
        "Verdicts": list(_verdicts(rounds)),
        "Audits": list(_audits(rounds)),
        f"Other validators, on round {rounds[-1].round}": [_view(each) for each in others],
        "What to change": list(_changes(explanation)),
        "Notes": [("", note) for note in (*disputes, *explanation.notes)],
    }
    return {title: rows for title, rows in everything.items() if rows}


def name_rounds(numbers: Sequence[int]) -> str:
    """Such as "rounds 1-3, 7"."""
    spans = []
    for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in group)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"round{'s' * (len(numbers) > 1)} {', '.join(spans)}"


def _verdicts(rounds: Sequence[Judged]) -> Iterator[Row]:
    for (status, reason), alike in groupby(rounds, lambda j: (j.verdict.status, j.verdict.reason)):
        yield name_rounds([judged.round for judged in alike]), f"{status}: {reason}"


def _audits(rounds: Sequence[Judged]) -> Iterator[Row]:
    for judged in rounds:
        if audit := judged.audit:
            yield (
                f"round {audit.round or judged.round}",
                f"{_OUTCOMES[audit.outcome]}: {audit.reason}",
            )
    if any(judged.audit for judged in rounds):
        yield "", "A score of 1 says that it sent just what a replay gives; 0, nothing like it."
    elif any(judged.verdict.merged for judged in rounds):
        yield "", "It was not drawn for an audit in these rounds."


def _view(judged: Judged) -> Row:
    audit = f"; audit {_OUTCOMES[judged.audit.outcome]}" if judged.audit else ""
    verdict = judged.verdict
    return judged.validator[:8], f"{verdict.status}: {verdict.reason}{audit}; {judged.share:.2%}"


def _changes(explanation: Explanation) -> Iterator[Row]:
    last = explanation.rounds[-1].round
    if not any(last in advice.rounds for advice in explanation.advice):
        earlier = " Before that:" if explanation.advice else ""
        yield "", f"Nothing: round {last} went well.{earlier}"
    for advice in explanation.advice:
        yield name_rounds(advice.rounds), advice.text
