"""What to change, for each reason code that a validator gives."""

from protocol.base.reasons import Code
from protocol.messages import Status, Verdict

_PORT = (
    "Let the validators reach the node: open its one TCP port, and behind a mapped port give "
    "--external-ip and --external-port. `node doctor` tests this."
)
_UNCHANGED = "Run an unchanged swarm-node, of the version that the run asks for."
_TOO_LATE = (
    "Its manifest must reach the coordinator soon after the boundary. Use a chain endpoint "
    "that does not lag (--network), and keep the machine's CPU and disk free at the boundary."
)
_DIVERGED = (
    "Its training diverged, or its GPU miscalculates. The node drops such an update by itself. "
    "If it recurs, try --no-compile, undo any overclocking, or change the GPU."
)
_NO_HELP = (
    f"Its update does not help the model as training would. {_UNCHANGED} If it is, test the "
    "GPU with `node bench`."
)

_ADVICE: dict[str, str] = {
    Code.JUST_REGISTERED: "Nothing: it registered during that round, and is judged from the next.",
    Code.NO_ADDRESS: (
        "No node has run with this hotkey in this run. Start one with `node run`, and check that "
        "it joins this run under this hotkey."
    ),
    Code.NO_ANSWER: (
        f"Check with `node status` that the node runs, and have it restarted when it ends. {_PORT}"
    ),
    Code.NO_MANIFEST: (
        "It had no training to announce at the boundary. That is normal in the round in which a "
        "node starts or catches up. If it goes on, look in its log for a GPU or data error, and "
        "check that it runs with --role miner."
    ),
    Code.NOT_FOLLOWING: (
        "It did not reach the round's state in time. Look in its log for why it is catching up."
    ),
    Code.NO_SEAT: (
        "The roster was full. Seats go to the most audited work, and some by lot, newcomers first. "
        "Stay online, which costs no standing, or train more tokens a round."
    ),
    Code.MISSED_COORDINATOR: _TOO_LATE,
    Code.NOT_CHECKED: "Nothing: the fault was that validator's, and costs the miner no standing.",
    Code.OWNER: "Nothing: the owner's hotkey only names the run and its amendments on the chain.",
    Code.LATE: _TOO_LATE,
    Code.MALFORMED: f"What it sent breaks the run's format. {_UNCHANGED}",
    Code.STALE_BASE: (
        "It had not caught up with the last round. That mends itself; if it recurs, check its "
        "download speed and that its chain endpoint does not lag."
    ),
    Code.NOT_SERVED: (
        "It stopped, or its uplink was too slow for its contributions to arrive in time. Look in "
        f"its log for a crash, and check its upload speed. {_PORT}"
    ),
    Code.WRONG_BYTES: (
        f"What it sent was not what it had signed. Check its disk and memory. {_UNCHANGED}"
    ),
    Code.BARRED: (
        "Keep it running: it is merged again when those rounds have passed. Run an unchanged "
        "node, since a failed replay forfeits all pay that has not vested."
    ),
    Code.DIVERGED: _DIVERGED,
    Code.HARMFUL: _DIVERGED,
    Code.ALL_ZERO: _NO_HELP,
    Code.USELESS: _NO_HELP,
    Code.NORM_OUTLIER: (
        "The size of its update does not fit the steps that it claims. Train at the run's "
        f"learning rate, and claim only steps that were taken. {_UNCHANGED}"
    ),
    Code.DUPLICATE: (
        "Its update is too like another. Each hotkey must train on its own pages; one training "
        "sent under two hotkeys, or an old update sent again, earns nothing."
    ),
    Code.OUTVOTED: (
        f"The other coordinators found its seal or its anchor false. {_UNCHANGED} If it is, test "
        "its memory and GPU. The run's owner can replace it with `node amend --coordinators`."
    ),
    Code.FALSE_SUM: (
        f"As a reducer it signed a result that is not the mean of what it was sent. {_UNCHANGED} "
        "If it is, test its memory."
    ),
    Code.REDUCER_FAILED: (
        f"Its work was merged, at reduced pay. {_PORT} On a slow uplink lower --bandwidth to be "
        "given fewer parts, or use --no-inbound to be given none."
    ),
}
_BUSY = "Keep its machine's CPU and disk free, and check its link to the host."
_IN_PRIVATE: dict[str, str] = {
    Code.NO_ADDRESS: "It has joined, and has yet to start its node with `node run --role miner`.",
    Code.MISSED_COORDINATOR: f"What it announced reached the host too late. {_BUSY}",
    Code.LATE: f"What it announced reached the host too late. {_BUSY}",
    Code.STALE_BASE: f"It had not caught up with the last round. That mends itself. {_BUSY}",
}
"""A private run has no wallet, repo or chain endpoint to check."""
UNKNOWN = "This release has no advice for that reason. Upgrade swarm-node, and read the node's log."


def advice_for(verdict: Verdict, *, private: bool = False) -> str | None:
    """None if all is well."""
    advice = _ADVICE | _IN_PRIVATE if private else _ADVICE
    return None if verdict.status is Status.SUCCESS else advice.get(verdict.code, UNKNOWN)
