"""A hotkey's standing: on this host, on the subnet and on the Hub."""

from collections.abc import Mapping

from node.app.checks.findings import Finding, fail, ok, warn
from node.system.keys import find_coldkeys
from node.system.settings import RoleName, WalletChoice
from protocol import __version__
from protocol.base.errors import RefusedError, UnavailableError
from protocol.base.interfaces import Hub, Neuron, Written
from protocol.commitments.owner import ownership_problem
from protocol.messages import version_key
from protocol.run import Run
from protocol.state.archive import SPEC

TRIAL_FILE = "doctor.txt"
_TRIAL = b"`node doctor` wrote this to check that the token may write here.\n"


def check_coldkeys(choice: WalletChoice) -> Finding:
    if found := find_coldkeys(choice):
        return warn(
            "coldkey",
            f"{found[0]} is on this host, and a node needs only the hotkey; if the machine is "
            "rented or shared, remove it, and move its funds to a new coldkey",
        )
    return ok("coldkey", f"none in {choice.path}")


def check_version(run: Run, number: int) -> Finding:
    """`number` is the current round."""
    ours, cure = version_key(__version__), "upgrade, and run the same command"
    if ours < version_key(needed := run.min_version(number)):
        return fail(
            "version", f"the run needs swarm-node {needed}, and this is {__version__}; {cure}"
        )
    for entry in run.amendments:
        if entry.min_version and ours < version_key(entry.min_version):
            return warn(
                "version",
                f"from round {entry.from_round} the run needs swarm-node {entry.min_version}, and "
                f"this is {__version__} in round {number}; {cure}",
            )
    return ok("version", f"swarm-node {__version__} may join")


def check_signer(run: Run, owner: str, written: Mapping[str, Written], number: int) -> Finding:
    if problem := ownership_problem(run, owner, written):
        return fail("run", problem)
    if run.has_ended:
        cure = f"join {run.successor}" if run.successor else "wait for the owner's next run"
        return warn("run", f"{run.repo} has no round left to train for; {cure}")
    signer = "its host" if run.spec.is_private else f"subnet {run.netuid}'s owner"
    return ok("run", f"{run.repo}, signed by {signer}, is in round {number}")


def check_registration(
    run: Run, neurons: Mapping[str, Neuron], hotkey: str, role: RoleName, number: int
) -> Finding:
    neuron = neurons.get(hotkey)
    if neuron.owns_subnet if neuron else hotkey == run.owner:
        return fail("registration", "this is the run owner's hotkey; run the node with another")
    if neuron is None:
        return fail(
            "registration",
            f"hotkey {hotkey} is not registered on subnet {run.netuid}; once all else passes, run "
            f"`btcli subnets register --netuid {run.netuid}` where your coldkey is",
        )
    may_validate = run.is_validator(neuron, number) or hotkey in run.all_coordinators
    if role is RoleName.VALIDATOR and not may_validate:
        return fail(
            "registration",
            f"UID {neuron.uid} has {neuron.stake:g} of stake and {'a' if neuron.permit else 'no'} "
            f"permit, and a validator needs a permit and more than {run.spec.validator_stake:g}; "
            "add stake, or use --role miner",
        )
    if hotkey in run.all_coordinators and not (neuron.permit and neuron.stake > 0):
        return warn(
            "registration",
            f"UID {neuron.uid} coordinates, but earns nothing without stake and a permit, so a "
            "full subnet evicts it first; add stake",
        )
    subnet = "" if run.spec.is_private else f" on subnet {run.netuid}"
    return ok("registration", f"UID {neuron.uid}{subnet}")


async def check_hub(hub: Hub, run: Run, hotkey: str, own_repo: str | None) -> Finding:
    """Tests the token by writing. Neither write changes anything that a peer reads."""
    is_coordinator = hotkey in run.all_coordinators
    try:
        user = await hub.whoami()
        if is_coordinator:
            await hub.commit(run.repo, {SPEC: run.text}, "Check write access")
        repo = own_repo or default_repo(user, run, hotkey)
        await hub.create(repo)
        await hub.commit(repo, {TRIAL_FILE: _TRIAL}, "Check write access")
    except RefusedError as error:
        if is_coordinator or own_repo:
            return fail("hub", f"{error}{', or correct --own-repo' if own_repo else ''}")
        return warn("hub", f"{error}. Until then this node earns, but publishes nothing of its own")
    except UnavailableError as error:
        return fail("hub", f"{error}; check the network, and try again")
    return ok("hub", f"{user} may write to {repo}{f' and {run.repo}' if is_coordinator else ''}")


def default_repo(user: str, run: Run, hotkey: str) -> str:
    return f"{user}/{run.spec.name}-{hotkey[:8]}"
