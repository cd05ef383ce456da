"""Gathering the reports that explain one UID."""

import re
from collections.abc import Sequence
from functools import partial

from node.monitor.observer import Observer
from node.system.backend import START_ATTEMPTS
from node.tools.explain.explanation import Explanation, Judged, explain_from, judged_in
from protocol.base.errors import InvalidError, NotFoundError, OperatorError
from protocol.base.retry import retry
from protocol.base.tasks import all_of
from protocol.messages import Report
from protocol.spec.hub_plan import hub_rounds

_READS_AT_ONCE = 8
_READ_ROUNDS = 32


def parse_subject(text: str) -> int | str:
    """A UID or a hotkey. What is neither is not repeated: it may be a secret, pasted by mistake."""
    if re.fullmatch(r"[0-9]{1,5}", text):
        return int(text)
    if re.fullmatch(r"[1-9A-HJ-NP-Za-km-z]{46,48}", text):
        return text
    raise OperatorError("name a UID, such as 3, or a hotkey's address, which starts with 5")


async def explain(observer: Observer, subject: int | str, round: int | None) -> Explanation:
    reading = partial(_read_reports, observer, round)
    reports, notes = await retry("read the verdicts", reading, 1.0, START_ATTEMPTS)
    last = reports[-1]
    hotkey = _hotkey_of(observer, subject, last, by_today=round is None)
    explanation = explain_from(observer.run.spec, reports, hotkey)
    neuron = observer.view.neurons.get(hotkey)
    if explanation is None or (round is not None and judged_in(last, hotkey) is None):
        flag = "" if observer.run.spec.is_private else " and --repo"
        raise OperatorError(
            f"{hotkey} registered at block {neuron.registered_at}, and has no verdict in round "
            f"{last.round}; ask about a later round, once it is judged"
            if neuron
            else f"{hotkey} is not registered in {observer.run.repo}, and has no verdict "
            f"in round {last.round}; check the hotkey{flag}"
        )
    if neuron is None:
        notes.append("This hotkey is no longer registered, and earns nothing now.")
    others = await _other_views(observer, explanation.rounds[-1])
    explanation.other_validators = [view for view in others if isinstance(view, Judged)]
    explanation.notes = notes + [view for view in others if isinstance(view, str)]
    return explanation


async def _read_reports(observer: Observer, round: int | None) -> tuple[list[Report], list[str]]:
    """The latest rounds, oldest first, and notes on those left out."""
    commit = await observer.archive.latest()
    judged = (await observer.archive.index(commit)).judged
    if not judged or (round or 0) > judged:
        newest = f"the last that has is round {judged}" if judged else "none has"
        raise OperatorError(f"round {round or 1} has no verdicts yet ({newest}); ask again later")
    last, notes = round or judged, []

    async def read(number: int) -> Report | None:
        try:
            return await observer.report(commit, number)
        except NotFoundError:
            return None
        except InvalidError as error:
            notes.append(f"Round {number}'s published verdicts are not trusted: {error}.")
            return None

    numbers = range(max(last - _READ_ROUNDS, 0) + 1, last + 1)
    reports: list[Report] = []
    for start in range(0, len(numbers), _READS_AT_ONCE):
        reports += filter(None, await all_of(*map(read, numbers[start : start + _READS_AT_ONCE])))
    if not reports or (round and reports[-1].round != round):
        kept = hub_rounds(observer.run.spec)
        raise OperatorError(f"{_why_none(last, judged, kept, notes)}; choose another --round")
    return reports, sorted(notes)


def _why_none(number: int, judged: int, kept: int, notes: Sequence[str]) -> str:
    if number <= judged - kept:
        return f"round {number}'s verdicts are gone, as the run's repo keeps {kept} rounds of them"
    distrust = next((note for note in notes if note.startswith(f"Round {number}'")), None)
    if distrust:
        return distrust.removesuffix(".")
    return f"round {number} has no verdicts; a round that is skipped has none, and changes no score"


def _hotkey_of(observer: Observer, subject: int | str, report: Report, *, by_today: bool) -> str:
    """A UID passes from one hotkey to another, so it means its holder at the time asked about."""
    if isinstance(subject, str):
        return subject
    holders = observer.view.neurons.values() if by_today else report.verdicts
    for holder in holders:
        if holder.uid == subject:
            return holder.hotkey
    when = "" if by_today else f" in round {report.round}"
    raise OperatorError(
        f"{observer.run.repo} has no UID {subject}{when}; choose one from 0 to "
        f"{max((holder.uid for holder in holders), default=0)}"
    )


async def _other_views(observer: Observer, seen: Judged) -> list[Judged | str]:
    """Each other validator's verdict, or why we have none."""

    def opinion(report: Report) -> Judged | str:
        name = f"Validator UID {observer.view.neurons[report.hotkey].uid}"
        return judged_in(report, seen.verdict.hotkey) or f"{name} did not judge this hotkey."

    reports = await observer.other_reports(seen.round, seen.validator)
    return [opinion(each) if isinstance(each, Report) else each for each in reports]
