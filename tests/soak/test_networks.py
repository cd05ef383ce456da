"""A swarm whose nodes each have a network namespace: NAT, delay, loss and a partition."""

import pytest

from tests.rig.checks import conclude
from tests.rig.faults import play
from tests.rig.netns import Network, lacking
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = pytest.mark.soak

PLAN = Plan(0.25, blocks_per_round=124, announce=14, collect=14, reduce=24, anchor=6, slot=52)
INSIDE_PORT, OUTSIDE_PORT = 7575, 41000
DELAY_MILLISECONDS = 100
"""Each way, on the link of `far`."""


@pytest.fixture(scope="module")
def network():
    if reason := lacking():
        pytest.skip(reason)
    with Network() as network:
        yield network


@pytest.fixture(scope="module")
def hosts(network):
    hosts = {name: network.host() for name in ("devnet", "first", "second", "near", "far")}
    hosts["mapped"] = network.host_behind_nat(mapped={OUTSIDE_PORT: INSIDE_PORT})
    hosts["closed"] = network.host_behind_nat()
    network.delay(hosts["far"], DELAY_MILLISECONDS)
    return hosts


@pytest.fixture(scope="module")
def swarm(tmp_path_factory, hosts):
    folder, outside = tmp_path_factory.mktemp("swarm"), hosts["mapped"].outside_address
    options = {
        "first": ["validator"],
        "second": ["validator"],
        "near": ["miner"],
        "far": ["miner"],
        "mapped": ["miner", "--external-ip", outside, "--external-port", OUTSIDE_PORT],
        "closed": ["miner", "--no-inbound"],
    }
    with Swarm(folder, PLAN) as swarm:
        devnet = hosts["devnet"]
        swarm.start_devnet("--bind", devnet.address, namespace=devnet.namespace.name)
        for name, given in options.items():
            namespace = hosts[name].namespace.name
            swarm.start(swarm.add(name, *given, home=folder / name, namespace=namespace))
        yield swarm


def test_miners_behind_nat_and_far_away_all_succeed(swarm):
    outcome = play(swarm)

    assert outcome.all_succeeded
    reducers = {name for name, verdict in outcome.verdicts.items() if verdict.reduced}
    assert reducers == {"near", "far", "mapped"}
    assert outcome.verdicts["closed"].merged


def test_all_succeed_though_packets_are_lost(swarm, hosts):
    lossy = [hosts[name] for name in ("first", "near", "mapped", "closed")]
    for host in lossy:
        host.lose(percent=3)

    outcome = play(swarm)
    for host in lossy:
        host.lose(percent=0)

    assert outcome.all_succeeded


def test_two_miners_that_cannot_reach_each_other_both_succeed(swarm, network, hosts):
    network.partition([hosts["near"]], [hosts["mapped"]])

    outcome = play(swarm)
    network.heal()

    assert outcome.all_succeeded


def test_a_partition_heals_without_a_fork(swarm, network, hosts):
    """Each side has a coordinator and two miners, and reaches the chain and the Hub."""
    ours, theirs = ("first", "near", "mapped"), ("second", "far", "closed")
    round = swarm.next_round()
    network.partition([hosts[name] for name in ours], [hosts[name] for name in theirs])
    for name in ("first", *theirs):
        swarm[name].disturb(round.boundary)
    swarm.reach(round.boundary)
    swarm.wait(lambda: swarm.outside.head.round >= round.number, "an anchor")
    swarm.wait(lambda: swarm.outside.report(round.number, swarm["second"].repo), "verdicts")
    network.heal()
    outcome = conclude(swarm, round)

    assert outcome.sealer == "first"
    assert outcome.seal.members == {swarm["near"].hotkey, swarm["mapped"].hotkey}
    assert play(swarm).all_succeeded
