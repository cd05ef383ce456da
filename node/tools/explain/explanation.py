"""Why one hotkey got what it got: a pure function of the validators' signed reports."""

from collections.abc import Sequence
from statistics import median_low
from typing import Literal

from pydantic import BaseModel

from node.monitor.advice import advice_for
from protocol.messages import Audit, Report, Verdict
from protocol.spec import RunSpec
from validator.history import Entry, History, Record
from validator.history.credit import believed_tokens, credit
from validator.history.standing import barred_for

SHOWN_ROUNDS = 10
_NOTABLY_LESS = 0.8


class Judged(BaseModel):
    """What one validator said of the hotkey in one round."""

    round: int
    validator: str
    verdict: Verdict
    share: float
    audit: Audit | None
    disputes: tuple[str, ...]
    """Where that validator found the round's seal wrong."""


class Advice(BaseModel):
    rounds: list[int]
    text: str


class Explanation(BaseModel):
    version: Literal[1] = 1
    run: str
    uid: int
    hotkey: str
    rounds: list[Judged]
    """Oldest first. Never empty."""
    pay: list[str]
    """What its share comes from, in sentences."""
    advice: list[Advice]
    other_validators: list[Judged] = []
    notes: list[str] = []
    """What could not be read, or was not trusted."""


def judged_in(report: Report, hotkey: str) -> Judged | None:
    verdict = next((each for each in report.verdicts if each.hotkey == hotkey), None)
    if verdict is None:
        return None
    return Judged(
        round=report.round,
        validator=report.hotkey,
        verdict=verdict,
        share=report.shares.get(verdict.uid, 0.0),
        audit=next((each for each in report.audits if each.hotkey == hotkey), None),
        disputes=report.disputes,
    )


def explain_from(spec: RunSpec, reports: Sequence[Report], hotkey: str) -> Explanation | None:
    """`reports` come oldest first. None if none of them judges that hotkey."""
    rounds = [judged for report in reports if (judged := judged_in(report, hotkey))]
    if not rounds:
        return None
    last, shown = rounds[-1], rounds[-SHOWN_ROUNDS:]
    past = [report for report in reports if report.round <= last.round]
    history = History().for_run(spec)
    for report in past:
        history = history.after(report.round, report.verdicts, report.audits, ())
    doubts = [] if spec.trusts_claims else _disbelief(history.record_of(last.verdict), last)
    return Explanation(
        run=str(spec.repo),
        uid=last.verdict.uid,
        hotkey=hotkey,
        rounds=shown,
        pay=_pay(spec, history, past, last),
        advice=[*doubts, *_advice(shown)],
    )


def _pay(spec: RunSpec, history: History, reports: Sequence[Report], last: Judged) -> list[str]:
    record, config = history.record_of(last.verdict), spec.incentives
    sentences = [_standing(reports[-1], last)]
    is_burned = last.verdict.hotkey == spec.owner or (last.share and record is None)
    if is_burned and config.burn:
        return [*sentences, "It is the owner's UID, whose share the chain burns."]
    if last.verdict.reason.startswith("a validator"):
        return [*sentences, "Weights pay for training; the chain pays a validator by its stake."]
    merged = [entry for entry in record.entries if entry.tokens] if record else []
    if record is None or not merged:
        span = f"rounds {reports[0].round} to {last.round}"
        return [*sentences, f"Only merged work is paid, and none of its work was merged in {span}."]
    entry = merged[-1]
    believed = believed_tokens(record, is_trusted=spec.trusts_claims)[record.entries.index(entry)]
    sentences += [
        f"Pay is an average of its believed tokens over about {config.memory_rounds * spec.period} "
        f"sealed rounds. It was merged in {len(merged)} of the last {len(reports)}.",
        f"In round {entry.round} it claimed {entry.tokens:,} tokens, where the median member "
        f"claimed {entry.usual_tokens:,}; {believed / entry.tokens:.0%} of that is believed.",
    ]
    unproven = [each for each in merged if each.held and not _is_proven(each)]
    if unproven and not spec.trusts_claims:
        sentences.append(
            f"Its work is unproven in {len(unproven)} of those {len(merged)} round(s), and is paid "
            "there as far as later audits bear it out."
        )
    if median_low(each.tokens / max(each.usual_tokens, 1) for each in merged) < _NOTABLY_LESS:
        sentences.append("It trains fewer tokens than most members; a faster GPU would earn more.")
    if any(each.rejected for each in record.entries):
        sentences.append("Each rejected contribution cut the average that it had built up.")
    if failed := [each.round for each in record.entries if each.was_caught]:
        sentences.append(f"The audit that it failed in round {failed[-1]} set its average to zero.")
    if barred := barred_for(history, record):
        sentences.append(f"It is left out of {barred} more sealed round(s).")
    if config.reducer_bonus and not any(each.reduced for each in merged):
        sentences.append(
            f"It has not served as a reducer, which pays {config.reducer_bonus:.0%} more and needs "
            "an inbound port."
        )
    return sentences


def _is_proven(entry: Entry) -> bool:
    """By an audit that could have failed."""
    if entry.proof or entry.finding is None:
        return entry.outcome == "proven"
    return entry.finding.passed and entry.finding.expected > entry.finding.error


def _standing(report: Report, last: Judged) -> str:
    if not last.share:
        return f"After round {last.round} it has no share of the weights."
    earning = [share for share in report.shares.values() if share]
    place = 1 + sum(share > last.share for share in earning)
    return (
        f"After round {last.round} it has {last.share:.2%} of the weights: place {place} among the "
        f"{len(earning)} UIDs that earn."
    )


def _disbelief(record: Record | None, last: Judged) -> list[Advice]:
    """Pay can be cut although the round was a SUCCESS and no audit has failed."""
    if record is None or not last.verdict.merged or record.entries[-1].was_caught:
        return []
    entry = record.entries[-1]
    borne_out = credit(record, entry.outcome)
    if borne_out < _NOTABLY_LESS:
        text = (
            f"Taken together, its audits bear out only {borne_out:.0%} of its claims. Train on "
            "every page claimed, in every round; its pay recovers as new audits show that."
        )
    elif believed_tokens(record)[-1] < _NOTABLY_LESS * borne_out * entry.held * entry.tokens:
        text = (
            "It claims far more than the median member, which is paid only as audits prove it. "
            "Keep it running, or spread its GPUs over several hotkeys."
        )
    else:
        return []
    return [Advice(rounds=[last.round], text=text)]


def _advice(rounds: Sequence[Judged]) -> list[Advice]:
    """The latest trouble first."""
    found: dict[str, list[int]] = {}
    for judged in rounds:
        texts = [advice_for(judged.verdict)]
        if judged.audit and not judged.audit.passed:
            texts.append(
                "Its update showed too little training on the pages that it claims. Train on "
                "every one of them; `node pages` rebuilds them from its published config."
            )
        for text in filter(None, texts):
            found.setdefault(text, []).append(judged.round)
    advice = (Advice(rounds=numbers, text=text) for text, numbers in found.items())
    return sorted(advice, key=lambda each: -each.rounds[-1])
