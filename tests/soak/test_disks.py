"""Real nodes on disks that fill up, and on files that rot."""

import os
import subprocess
from contextlib import ExitStack, suppress
from signal import SIGKILL

import pytest

from tests.rig.checks import conclude
from tests.rig.faults import play
from tests.rig.runs import Plan
from tests.rig.swarm import Swarm

pytestmark = pytest.mark.soak

OWN_DISKS = {"first": "validator", "second": "validator", "a": "miner"}


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swarm")
    with ExitStack() as stack:
        for name in OWN_DISKS:
            (folder / name).mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder / name]
            if subprocess.run(mount, capture_output=True).returncode:
                pytest.skip("needs the right to mount a tmpfs")
            stack.callback(subprocess.run, ["umount", "--lazy", folder / name], check=True)
        swarm = stack.enter_context(Swarm(folder, Plan()))
        swarm.start_devnet()
        swarm.start(*(swarm.add(n, role, home=folder / n) for n, role in OWN_DISKS.items()))
        swarm.start(*map(swarm.add, "bc"))
        assert play(swarm).all_succeeded
        yield swarm


def fill(folder):
    with (folder / "ballast").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))


def kill(swarm, node):
    node.disturb(swarm.run.boundary(swarm.checked + 1))
    node.may_end = True
    node.process.signal(SIGKILL)
    swarm.wait(lambda: not node.process.family(), f"{node.name} to end")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(("name", "sealer"), [("a", "first"), ("first", "second")])
def test_a_full_disk_is_reported_and_recovered_from(swarm, name, sealer):
    node, round = swarm[name], swarm.next_round()
    node.disturb(round.boundary)

    def stays_full():
        fill(node.home)  # again and again, since the node frees what it can
        return swarm.outside.head.round >= round.number and "No space left" in node.log

    swarm.wait(stays_full, "a sealed round, and a word of the full disk")
    (node.home / "ballast").unlink()

    assert conclude(swarm, round).sealer == sealer
    assert "free some space" in node.log
    assert play(swarm).all_succeeded


@pytest.mark.parametrize("name", ["a", "first"])
def test_a_node_restarts_with_every_file_of_its_state_cut_short(swarm, name):
    node = swarm[name]
    swarm.recover()
    uid = node.status()["uid"]
    kill(swarm, node)
    for path in filter(lambda path: path.is_file(), list(swarm.state_of(node).rglob("*"))):
        cut_short(path)

    swarm.start(node)
    outcome = play(swarm)

    assert outcome.all_succeeded
    assert outcome.verdicts[name].uid == uid
    assert "is corrupt" in node.log


@pytest.mark.parametrize("name", ["c", "first"])
def test_a_running_node_repairs_rotten_weights(swarm, name):
    node, round = swarm[name], swarm.next_round()
    node.disturb(round.boundary)
    before = node.log.count("is corrupt or gone")
    for digest in swarm.find_seal(swarm.outside.head).message.pieces:
        flip_a_bit(swarm.state_of(node) / "blobs" / digest)

    assert conclude(swarm, round).seal
    assert node.log.count("is corrupt or gone") > before
    assert play(swarm).all_succeeded
