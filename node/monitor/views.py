"""What the dashboard draws, as JSON."""

from collections.abc import Mapping
from typing import Any

from node.monitor.advice import advice_for
from node.monitor.feed import SHOWN_ROUNDS, Feed, JudgedRound
from node.monitor.guests import Guest, Listed, guest_rows
from node.monitor.run_state import is_private, seconds_of
from protocol.messages import MAX_UIDS, Status
from protocol.run import Run
from protocol.state.journal import Journal
from validator.publishing.totals import Totals

Json = dict[str, Any]

MAX_CURVE_POINTS = 1024
_LETTERS = {
    Status.SUCCESS: "S",
    Status.FAIL: "F",
    Status.NON_PARTICIPATING: "N",
    Status.NOT_ALIVE: "A",
}


def now_view(feed: Feed, journal: Journal | None) -> Json:
    """What changes with every block. Small, because it is asked for every second."""
    run, clock, view = feed.observer.run, feed.observer.clock, feed.observer.view
    number = run.round_at(clock.block)
    round, entries = run.round(number), [*journal.entries, journal.current] if journal else []
    phases = next((entry.phases for entry in entries if entry.round == number), [])
    uids = {hotkey: neuron.uid for hotkey, neuron in view.neurons.items()}
    return {
        "run": {
            "id": run.id,
            "name": run.spec.name,
            "repo": run.repo,
            "network": run.network,
            "netuid": run.netuid,
            "is_private": is_private(run),
            "unit": "step" if run.spec.has_custom_model else "token",
            "last_round": run.last_round,
            "is_end_estimated": bool(run.spec.epochs) and not run.has_ended,
            "schedule_end": _schedule_end(run, number),
            "skipped": run.skipped,
            "blocks_per_round": run.spec.blocks_per_round,
            "block_seconds": clock.times.block_seconds,
        },
        "state": feed.state.model_dump(),
        "rates": _rates(feed),
        "block": clock.block,
        "head": view.head.round,
        "judged": feed.judged,
        "round": {
            "number": number,
            "is_over": run.is_over(number),
            "boundary": round.boundary,
            "close": round.close,
            "slots": [
                {"uid": uids.get(slot.hotkey), "start": slot.start, "end": slot.end}
                for slot in round.slots
            ],
            "phases": [phase.model_dump() for phase in phases],
        },
        "traffic": [
            [entry.round, entry.bytes_sent, entry.bytes_received]
            for entry in entries[-SHOWN_ROUNDS - 1 : -1]
        ],
        "revision": feed.revision,
        "problem": feed.problem,
    }


def guests_view(listed: Listed, feed: Feed | None, live: Mapping[str, str] | None) -> list[Json]:
    """`live` is what a coordinator knows of its miners now. Others go by the last verdicts."""
    if feed is None:
        return [vars(row) | {"activity": None} for row in guest_rows(listed, None, Totals())]
    last, view = feed.last.report if feed.last else None, feed.observer.view
    rows, state = guest_rows(listed, last, feed.totals), feed.state
    if live is None:
        verdicts = last.verdicts if last and state.name != "stalled" else ()
        live = {each.hotkey: "training" for each in verdicts if each.merged}

    def activity(row: Guest) -> str | None:
        if row.state != "joined" or not (state.has_countdown or state.name == "waiting"):
            return None
        if row.hotkey and row.hotkey in live:
            return live[row.hotkey]
        if row.hotkey not in view.commitments:
            return "not started"
        if row.verdict == Status.NOT_ALIVE or row.tokens:
            return "away"
        return "validating" if row.role == "validator" else "starting"

    uids: dict[str | None, int] = {hotkey: each.uid for hotkey, each in view.neurons.items()}
    return [vars(row) | {"uid": uids.get(row.hotkey), "activity": activity(row)} for row in rows]


def rounds_view(feed: Feed) -> Json:
    """One letter for each verdict, so that 256 UIDs by 48 rounds stay small."""
    rounds = sorted(feed.rounds.items())
    last = feed.last.report if feed.last else None
    losses = sorted(feed.losses.items())
    stride = len(losses) // MAX_CURVE_POINTS + 1
    shares = _shares(feed)
    peers = {
        verdict.uid: {
            "uid": verdict.uid,
            "hotkey": verdict.hotkey,
            "reason": verdict.reason,
            "share": shares.get(verdict.uid, 0.0),
        }
        for verdict in (last.verdicts if last else ())
    }
    return {
        "revision": feed.revision,
        "losses": losses[::-stride][::-1],
        "rounds": [_summary(number, each, feed.outer_step_bytes) for number, each in rounds],
        "peers": [peers[uid] for uid in sorted(peers) if uid < MAX_UIDS],
    }


def verdict_view(feed: Feed, number: int, uid: int) -> Json | None:
    judged = feed.rounds.get(number)
    if judged is None:
        return None
    report = judged.report
    verdict = next((each for each in report.verdicts if each.uid == uid), None)
    if verdict is None:
        return None
    audit = report.audit_of(verdict.hotkey)
    return {
        "round": number,
        "validator": report.hotkey,
        "verdict": verdict.model_dump(mode="json"),
        "share": report.shares.get(uid, 0.0),
        "audit": audit.model_dump(mode="json") | {"outcome": audit.outcome} if audit else None,
        "account": account.model_dump(mode="json")
        if (account := report.accounts.get(uid))
        else None,
        "advice": advice_for(verdict, private=is_private(feed.observer.run)),
    }


def _schedule_end(run: Run, number: int) -> int | None:
    """The round in which the learning rate has decayed: the length of a run that has no end."""
    plan = run.spec_for(number).schedule
    turns = plan.warmup_rounds + plan.hold_rounds + plan.decay_rounds
    return None if plan.decay == "constant" else turns + run.skipped


def _rates(feed: Feed) -> Json | None:
    """Of the last judged round, and only while the run is live."""
    if (last := feed.last) is None or feed.state.name != "live":
        return None
    number, steps = last.report.round, last.outer_steps
    seconds = seconds_of(feed.observer.run, feed.observer.clock, number, last.since)
    results = steps * feed.outer_step_bytes if steps and feed.outer_step_bytes else None
    return {
        "round": number,
        "tokens_per_second": sum(each.tokens for each in last.report.verdicts) / seconds,
        "seconds_per_outer_step": seconds / steps if steps else None,
        "result_bytes_per_second": results and results / seconds,
    }


def _shares(feed: Feed) -> Mapping[int, float]:
    """By UID: of the pay or, in a private run, of all that was merged."""
    if (last := feed.last) is None:
        return {}
    if not is_private(feed.observer.run):
        return last.report.shares
    tokens = feed.totals.tokens
    merged = sum(tokens.values()) or 1
    return {each.uid: tokens.get(each.hotkey, 0) / merged for each in last.report.verdicts}


def _summary(number: int, judged: JudgedRound | None, step_bytes: int | None) -> Json:
    if judged is None:
        return {"round": number, "verdicts": None}
    report, steps = judged.report, judged.outer_steps
    letters = {each.uid: _LETTERS[each.status] for each in report.verdicts if each.uid < MAX_UIDS}
    return {
        "round": number,
        "verdicts": "".join(letters.get(uid, ".") for uid in range(max(letters, default=-1) + 1)),
        "members": sum(each.merged for each in report.verdicts),
        "tokens": sum(each.tokens for each in report.verdicts),
        "outer_steps": steps,
        "result_bytes": round(steps * step_bytes) if steps and step_bytes else None,
        "disputes": report.disputes,
    }
