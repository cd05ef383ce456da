"""A host whose files came from a backup serves nobody, until `node restore` has run."""

import json
import os
import shutil
import subprocess

import pytest
from torch import nn

from node import api
from node.host import hosting as launching
from node.host import timeline
from node.host.backend import join
from node.host.members import Members, invite
from node.host.restoring import note_moved, restore
from node.host.timeline import Timeline
from node.monitor.observer import observe
from node.owner.launching.launch import revise
from node.system.backend import find_run
from node.system.home import Home
from node.system.settings import RoleName
from protocol.base.errors import OperatorError, UnavailableError
from tests.node.host.hosted import REPO, chain_of, hosted_in
from tests.node.host.test_launch import hosting, run_seen_with
from tests.protocol.clients.p2p.peers import free_port


def back_up(home):
    """Returns what puts the backup in place of the home's files."""
    backup = shutil.copytree(home.host, home.root.with_name("backup"))

    def put_back():
        shutil.rmtree(home.host)
        shutil.copytree(backup, home.host)

    return put_back


@pytest.fixture
def snapshots(monkeypatch):
    """A snapshot of a disk brings back the change times too."""
    monkeypatch.setattr(Timeline, "_is_copy", lambda _: False)


async def visit(hosted, invitation, name, blocks=0):
    async with hosted.joining(invitation, name) as backend:
        chain = await chain_of(backend)
        for _ in range(blocks):
            await chain.commit(b"address")
        return await backend.repo()


@pytest.mark.parametrize("while_running", [True, False])
async def test_a_copy_does_not_start_until_its_owner_says_that_it_was_only_moved(
    tmp_path, while_running
):
    async with hosted_in(tmp_path) as hosted:
        await visit(
            hosted, invitation := hosted.invite("ada"), "ada", blocks=0 if while_running else 3
        )
        if not while_running:
            await hosted.stop()
        put_back = back_up(hosted.home)
        await hosted.stop()
        put_back()
        with pytest.raises(OperatorError, match=r"is a copy.*node restore"):
            await hosted.start()
        await hosted.stop()

        await note_moved(hosted.home)

        await hosted.start()
        assert await visit(hosted, invitation, "ada") == REPO


@pytest.mark.parametrize("news", ["a revocation", "a start", "blocks", "a newcomer"])
async def test_a_member_shows_a_snapshot_that_it_is_behind(tmp_path, snapshots, news):
    async with hosted_in(tmp_path) as hosted:
        invitations = {name: hosted.invite(name) for name in ("ada", "eve", "new")}
        for name in ("ada", "eve"):
            await visit(hosted, invitations[name], name)
        put_back, witness = back_up(hosted.home), "new" if news == "a newcomer" else "ada"
        if news == "a revocation":
            hosted.members.revoke("eve")
        elif news == "a start":
            await hosted.stop()
            await hosted.start()
        await visit(hosted, invitations[witness], witness, blocks=2 * (news == "blocks"))
        await hosted.stop()
        put_back()
        await hosted.start()

        for name in (witness, "eve"):
            with pytest.raises(UnavailableError, match="restored from a backup"):
                await visit(hosted, invitations[name], name)
        with pytest.raises(OperatorError, match="the run has gone on"):
            await hosted.server.timeline.watch()
        await hosted.stop()
        for attempt in (note_moved(hosted.home), hosted.start()):
            with pytest.raises(OperatorError, match="the run has gone on"):
                await attempt


async def test_an_older_list_of_members_alone_stops_the_host(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        await visit(hosted, hosted.invite("eve"), "eve")
        older = (path := hosted.home.host / "members.json").read_bytes()
        hosted.members.revoke("eve")
        await hosted.stop()
        path.write_bytes(older)
        with pytest.raises(OperatorError, match="the run has gone on"):
            await hosted.start()


async def test_a_mark_that_the_host_did_not_sign_stops_nothing(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        await visit(hosted, invitation := hosted.invite("ada"), "ada")
        (path,) = (tmp_path / "ada/memberships").glob("*.mark")
        start, _, changes, signature = json.loads(path.read_bytes())["mark"].split(".")
        for mark in (f"{start}.99999.{changes}.{signature}", "a.b", "é\n", 7):
            path.write_text(json.dumps({"version": 1, "mark": mark}))
            assert await visit(hosted, invitation, "ada") == REPO


@pytest.mark.parametrize("chore", ["chmod", "chown", "link"])
async def test_a_change_of_owner_or_mode_makes_no_copy(tmp_path, chore):
    """Container runtimes make one whenever they mount a volume, and some backups link files."""
    async with hosted_in(tmp_path) as hosted:
        await visit(hosted, invitation := hosted.invite("ada"), "ada", blocks=1)
        await hosted.stop()
        (stamp,) = hosted.home.host.glob("*.stamp")
        if subprocess.check_output(["stat", "-c", "%W", stamp]).strip() == b"0":
            pytest.skip("this file system keeps no birth times")
        before = stamp.stat().st_ctime_ns
        while stamp.stat().st_ctime_ns == before:
            if chore == "link":
                os.link(stamp, tmp_path / "link")
                (tmp_path / "link").unlink()
            elif chore == "chmod":
                stamp.chmod(0o660)
            else:
                os.chown(stamp, os.getuid(), -1)
        await hosted.start()
        assert await visit(hosted, invitation, "ada") == REPO


async def test_a_member_that_missed_more_starts_than_are_kept_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "KEPT_STARTS", 2)
    async with hosted_in(tmp_path) as hosted:
        await visit(hosted, invitation := hosted.invite("ada"), "ada")
        for _ in range(3):
            await hosted.stop()
            await hosted.start()
        assert await visit(hosted, invitation, "ada") == REPO


async def test_a_guest_that_came_during_a_launch_that_failed_does_not_stop_the_next(
    tmp_path, monkeypatch
):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml", name="ours")
    home, guest, invited = Home.open(tmp_path / "host"), Home.open(tmp_path / "ada"), []

    async def fail(*_):
        invited.append(invite(home, "ada", RoleName.MINER, 1))
        await run_seen_with(invited[0], guest)

    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="still preparing"):
        patch.setattr(launching, "_launch", fail)
        async with hosting(home, spec, ("127.0.0.1", free_port())):
            pass
    async with hosting(home, spec):
        assert (await run_seen_with(invited[0], guest)).repo == "host/ours"


async def test_a_restore_keeps_who_is_named_and_voids_all_that_members_can_have_seen(tmp_path):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml", name="ours", rounds=10)
    spec = revise(spec, schedule={"decay": "linear", "decay_rounds": 10, "final_share": 0})
    home, homes = Home.open(tmp_path / "host"), {n: Home.open(tmp_path / n) for n in "abcx"}
    async with hosting(home, spec, ("127.0.0.1", free_port())):
        invitations = {name: invite(home, name, RoleName.MINER, 1) for name in "abc"}
        for name in "ab":
            await run_seen_with(invitations[name], homes[name])
    put_back = back_up(home)
    async with hosting(home, None) as server:
        Members(home).revoke("b")
        for name in "ca":
            run = await run_seen_with(invitations[name], homes[name])
        seen = server.chain.block
    put_back()

    for keep in (None, ["a", "c"]):
        with pytest.raises(OperatorError, match="the backup's members are a, b, and it cannot"):
            await restore(home, keep)
    assert "back at the weights of round 0" in await restore(home, ["A"])

    async with hosting(home, None):
        for invitation, guest in (("b", "b"), ("c", "x")):
            with pytest.raises(OperatorError, match="was revoked"):
                await run_seen_with(invitations[invitation], homes[guest])
        async with join(homes["a"], invitations["a"], wait=False) as backend:
            run = await find_run(home, hub := backend.hub(None), await backend.repo())
            now = run.round_at((await observe(run, hub, await chain_of(backend))).clock.block)
    assert now > run.round_at(seen) and all(map(run.is_void, range(1, now + 1)))
    assert (run.last_round, run.rate_factor(now + 1)) == (now + 10, pytest.approx(0.9))
