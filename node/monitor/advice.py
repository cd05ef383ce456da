"""What to change, for each reason that a validator gives."""

import re

from protocol.messages import Status, Verdict

_PORT = (
    "Let the validators reach the node: open its one TCP port, and behind a mapped port give "
    "--external-ip and --external-port. `node doctor` tests this."
)
_UNCHANGED = "Run an unchanged swarm-node, of the version that the run asks for."

# The first match wins. A reason may end in a peer's own words, so each is matched at its start.
_ADVICE = {
    r"its contribution was merged|a validator that (sealed|followed)": None,
    r"no answer to the liveness probe: it registered after": (
        "Nothing: it registered during that round, and is judged from the next."
    ),
    r"no answer to the liveness probe: it has published no address": (
        "No node has run with this hotkey in this run. Start one with `node run`, and check that "
        "--repo names this run and --wallet-hotkey this hotkey."
    ),
    r"no answer to the liveness probe": (
        f"Check with `node status` that the node runs, and have it restarted when it ends. {_PORT}"
    ),
    r"it is alive, but announced no manifest": (
        "It had no training to announce at the boundary. That is normal in the round in which a "
        "node starts or catches up. If it goes on, look in its log for a GPU or data error, and "
        "check that it runs with --role miner."
    ),
    r"a validator that is alive, but did not follow": (
        "It did not reach the round's state in time. Look in its log for why it is catching up."
    ),
    r"it announced, but more joined": (
        "The roster was full. Seats go to the most audited work, and some by lot, newcomers first. "
        "Stay online, which costs no standing, or train more tokens a round."
    ),
    r"its manifest reached us, but not the coordinator|its manifest (came|arrived)": (
        "Its manifest must reach the coordinator soon after the boundary. Use a chain endpoint "
        "that does not lag (--network), and keep the machine's CPU and disk free at the boundary."
    ),
    r"it was a reducer, and did not serve": (
        f"Its work was merged, at reduced pay. {_PORT} On a slow uplink lower --bandwidth to be "
        "given fewer parts, or use --no-inbound to be given none."
    ),
    r"it announced, but did not serve its contribution: it served bytes": (
        f"What it sent was not what it had signed. Check its disk and memory. {_UNCHANGED}"
    ),
    r"it announced, but did not serve": (
        "It stopped, or its uplink was too slow for the contribution to arrive in time. Look in "
        f"its log for a crash, and check its upload speed. {_PORT}"
    ),
    r"it trained from state": (
        "It had not caught up with the last round. That mends itself; if it recurs, check its "
        "download speed and that its chain endpoint does not lag."
    ),
    r"non-finite values|values are too large|the merged model was worse": (
        "Its training diverged, or its GPU miscalculates. The node drops such an update by itself. "
        "If it recurs, drop --compile, undo any overclocking, or change the GPU."
    ),
    r"all of its values are zero|it shares no direction|it claims no pages": (
        f"Its update does not help the model as training would. {_UNCHANGED} If it is, test the "
        "GPU with `node bench`."
    ),
    r"its norm is": (
        "The size of its update does not fit the steps that it claims. Train at the run's "
        f"learning rate, and claim only steps that were taken. {_UNCHANGED}"
    ),
    r"it repeats": (
        "Its update is too like another. Each hotkey must train on its own pages; one training "
        "sent under two hotkeys, or an old update sent again, earns nothing."
    ),
    r"it failed an audit": (
        "Keep it running: it is merged again when those rounds have passed. Train on every page "
        "that it claims, because each further failure bars it for longer."
    ),
    r"the manifest|block_list|inner_step|part \d+|wrong (length|format)|bad (index|scale)"
    r"|format version|\d+ entries": f"What it sent breaks the run's format. {_UNCHANGED}",
}
UNKNOWN = "This release has no advice for that reason. Upgrade swarm-node, and read the node's log."


def advice_for(verdict: Verdict) -> str | None:
    """None if all is well."""
    for pattern, advice in _ADVICE.items():
        if re.match(pattern, verdict.reason):
            return advice
    return None if verdict.status is Status.SUCCESS else UNKNOWN
