"""What the dashboard draws, as JSON."""

from typing import Any

from node.monitor.advice import advice_for
from node.monitor.feed import SHOWN_ROUNDS, Feed, JudgedRound
from node.monitor.run_state import run_state
from protocol.messages import MAX_UIDS, Status
from protocol.state.journal import Journal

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
            "last_round": run.last_round,
            "blocks_per_round": run.spec.blocks_per_round,
            "block_seconds": clock.times.block_seconds,
        },
        "state": run_state(run, clock, view).model_dump(),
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


def rounds_view(feed: Feed) -> Json:
    """One letter for each verdict, so that 256 UIDs by 48 rounds stay small."""
    rounds = sorted(feed.rounds.items())
    last = next((each.report for _, each in reversed(rounds) if each), None)
    losses = sorted(feed.losses.items())
    stride = len(losses) // MAX_CURVE_POINTS + 1
    peers = {
        verdict.uid: {
            "uid": verdict.uid,
            "hotkey": verdict.hotkey,
            "reason": verdict.reason,
            "share": last.shares.get(verdict.uid, 0.0) if last else 0.0,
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
        "advice": advice_for(verdict),
    }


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
