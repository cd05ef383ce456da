"""Why one hotkey got what it got: a pure function of the validators' signed reports."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import Literal

from pydantic import BaseModel

from node.monitor.advice import advice_for
from protocol.messages import Account, Audit, Report, Verdict
from protocol.spec import RunSpec
from validator.history.vesting import Vesting

SHOWN_ROUNDS = 10
_NOTABLY_LESS = 0.8


class Judged(BaseModel):
    """What one validator said of the hotkey in one round."""

    round: int
    validator: str
    verdict: Verdict
    share: float
    audit: Audit | None
    """Of those that ended in that round, the one that says most."""
    account: Account | None = None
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
        audit=report.audit_of(hotkey),
        account=report.accounts.get(verdict.uid),
        disputes=report.disputes,
    )


def explain_from(spec: RunSpec, reports: Sequence[Report], hotkey: str) -> Explanation | None:
    """`reports` come oldest first. None if none of them judges that hotkey."""
    rounds = [judged for report in reports if (judged := judged_in(report, hotkey))]
    if not rounds:
        return None
    last, shown = rounds[-1], rounds[-SHOWN_ROUNDS:]
    past = [report for report in reports if report.round <= last.round]
    return Explanation(
        run=str(spec.repo),
        uid=last.verdict.uid,
        hotkey=hotkey,
        rounds=shown,
        pay=_work(spec, past, rounds) if spec.is_private else _pay(spec, past, rounds),
        advice=_advice(shown),
    )


def _work(spec: RunSpec, reports: Sequence[Report], rounds: Sequence[Judged]) -> list[str]:
    """A private run pays nobody."""
    if rounds[-1].verdict.reason.startswith("a validator"):
        return ["It is a validator, which does not train."]
    merged, unit = (
        [e.verdict.tokens for e in rounds],
        "steps" if spec.has_custom_model else "tokens",
    )
    total = sum(verdict.tokens for report in reports for verdict in report.verdicts)
    return [
        f"It was merged in {sum(map(bool, merged))} of the last {len(reports)} sealed rounds.",
        f"In those it did {sum(merged) / max(total, 1):.2%} of the work, {sum(merged):,} {unit}.",
    ]


def _pay(spec: RunSpec, reports: Sequence[Report], rounds: Sequence[Judged]) -> list[str]:
    last, config = rounds[-1], spec.incentives
    sentences, paid = [_standing(reports[-1], last)], [e for e in rounds if e.verdict.tokens]
    is_burned = last.verdict.hotkey == spec.owner or (last.share and not (last.account or paid))
    if is_burned and config.burn:
        return [*sentences, "It is the owner's UID, whose share the chain burns."]
    if last.verdict.reason.startswith("a validator"):
        return [*sentences, "Weights pay for training; the chain pays a validator by its stake."]
    sentences += _vesting(Vesting.of(spec), last.account) if last.account else []
    if not paid:
        span = f"rounds {reports[0].round} to {last.round}"
        return [*sentences, f"Only merged work is paid, and none of its work was merged in {span}."]
    verdict, report = paid[-1].verdict, next(e for e in reports if e.round == paid[-1].round)
    usual = median_low(each.tokens for each in report.verdicts if each.tokens)
    earned = (
        "" if verdict.earned is None else f", and {verdict.earned:,} were traced into the model"
    )
    sentences += [
        f"It was merged in {len(paid)} of the last {len(reports)} sealed rounds.",
        f"In round {report.round} it claimed {verdict.tokens:,} tokens{earned}. The median member "
        f"claimed {usual:,}.",
    ]
    if verdict.tokens < _NOTABLY_LESS * usual:
        sentences.append("It trains fewer tokens than most members; a faster GPU would earn more.")
    failed = [e.audit.round for e in rounds if e.audit and not e.audit.passed and e.audit.stretch]
    if failed:
        sentences.append(f"The replay of round {failed[-1]} forfeited all that had not vested.")
    if config.reducer_bonus and not any(each.verdict.reduced for each in paid):
        sentences.append(
            f"It has not served as a reducer, which pays {config.reducer_bonus:.0%} more and needs "
            "an inbound port."
        )
    return sentences


def _vesting(vesting: Vesting, account: Account) -> list[str]:
    sentences = []
    if waiting := sum(account.waiting.values()):
        sentences.append(
            f"It has earned {waiting:,.0f} tokens that begin to vest when a replay has passed for "
            "them. Its stake is too small to vouch for them, or is on hold."
        )
    if account.held:
        sentences.append(
            f"Its stake of {account.unvested:,.0f} tokens is on hold, since the validator could "
            "not make a replay that it had drawn. Nothing is lost: it vests again once a replay "
            f"has passed, or after {account.held} sealed round(s)."
        )
    elif account.unvested:
        half = math.ceil(math.log(0.5) / math.log(1 - 1 / vesting.rounds))
        sentences.append(
            f"It has {account.unvested:,.0f} tokens vesting, and {account.vested:,.0f} vested. "
            f"Weights follow what vests: 1/{vesting.rounds} in each sealed round, or half within "
            f"{half}, whether or not it goes on."
        )
    if account.barred:
        sentences.append(f"It is left out of {account.barred} more sealed round(s).")
    return sentences


def _standing(report: Report, last: Judged) -> str:
    if not last.share:
        return f"After round {last.round} it has no share of the weights."
    earning = [share for share in report.shares.values() if share]
    place = 1 + sum(share > last.share for share in earning)
    return (
        f"After round {last.round} it has {last.share:.2%} of the weights: place {place} among the "
        f"{len(earning)} UIDs that earn."
    )


def _advice(rounds: Sequence[Judged]) -> list[Advice]:
    """The latest trouble first."""
    found: dict[str, list[int]] = {}
    for judged in rounds:
        texts = [advice_for(judged.verdict)]
        if judged.audit and not judged.audit.passed:
            texts.append(
                "What it sent is not what its trace says. Run an unchanged node, and check the "
                "card for faults; `node verify` on that round repeats the replay."
            )
        elif judged.audit and judged.audit.credit < 1:
            texts.append(
                "Its work was hard to repeat, so not all of it is paid. Long sends do that: give "
                "it a link on which it can send in every sync."
            )
        if judged.verdict.earned == 0:
            texts.append(
                "None of its claim could be traced into the model. Keep the node running and "
                "reachable until each round is judged. Steps that are merged late count later."
            )
        for text in filter(None, texts):
            found.setdefault(text, []).append(judged.round)
    advice = (Advice(rounds=numbers, text=text) for text, numbers in found.items())
    return sorted(advice, key=lambda each: -each.rounds[-1])
