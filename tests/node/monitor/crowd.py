"""A played run, lengthened and crowded with made-up but properly signed verdicts."""

import json
import random

from protocol.commitments.head import Head
from protocol.messages import Anchor, Status, Verdict
from protocol.state.archive import INDEX, REPORT, Index, round_path
from tests.node.tools.played import LAST

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
_REASONS = {
    Status.SUCCESS: "its contribution was merged",
    Status.FAIL: f"it announced, but did not serve its contribution: {MARKUP}",
    Status.NON_PARTICIPATING: "it announced, but more joined than the roster seats",
    Status.NOT_ALIVE: "no answer to the liveness probe: no answer in time",
}
_ODDS = ((60, 1, 2, 0.5), (60, 1, 2, 0.5), (2, 1, 6, 1), (1, 3, 0, 2), (0, 0, 0, 1))


async def crowd(played, uids=256, rounds=60):
    """Returns its observer. UID 7 always fails, with markup for a reason."""
    model, dice = played.world.report(LAST), random.Random(0)
    odds = [(0, 1, 0, 0) if uid == 7 else dice.choice(_ODDS) for uid in range(uids)]
    losses = {number: 2 + 4 / number**0.5 + dice.random() / 20 for number in range(1, rounds + 1)}
    for number, loss in losses.items():
        verdicts = tuple(
            _verdict(uid, *dice.choices(list(Status), odds[uid])) for uid in range(uids)
        )
        total = sum(each.tokens for each in verdicts)
        played.republish(
            model,
            "v0",
            round=number,
            verdicts=verdicts,
            shares={each.uid: each.tokens / total for each in verdicts if each.tokens},
            held_out=model.held_out.model_copy(update={"loss": loss}),
        )
    del played.newest[round_path(rounds - 5, REPORT)]
    history = [{"step": number, "eval_loss": loss} for number, loss in losses.items()]
    played.newest["trainer_state.json"] = json.dumps({"log_history": history}).encode()
    played.newest[INDEX] = Index(round=rounds, judged=rounds).model_dump_json().encode()
    observer = await played.observer()
    observer.view.tracker.head = Head(Anchor(round=rounds, digest="0" * 64))
    observer.clock.block = played.run.boundary(rounds) + 15
    observer.view.block = observer.clock.block
    return observer


def _verdict(uid, status):
    merged = status is Status.SUCCESS
    return Verdict(
        uid=uid,
        hotkey="5" + "".join(random.Random(uid).choices("ABCDEFGHJKabcdefghijk23456789", k=47)),
        registered_at=0,
        status=status,
        reason=_REASONS[status],
        code="merged" if merged else "unknown",
        merged=merged,
        tokens=merged * (1_000_000 + uid * 7919 % 1000 * 3000),
    )
