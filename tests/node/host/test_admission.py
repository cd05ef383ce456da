"""Who gets in, and what everybody else is told."""

import asyncio
import errno
import json
from dataclasses import replace

import aiohttp
import pytest

from node.host import wire
from node.host.backend import connect
from node.host.membership import Membership
from node.system.home import Home
from node.system.settings import RoleName, Target
from protocol.base.errors import OperatorError
from protocol.base.retry import retry
from tests.node.host.hosted import REPO, chain_of, hosted_in, hotkey_of


async def answers_on_every_route(hosted, token):
    identity = hosted.premises.identity
    pinned = aiohttp.Fingerprint(bytes.fromhex(identity.fingerprint))
    routes = [(each.method, each.resource.canonical) for each in hosted.server.app.router.routes()]
    assert ("GET", wire.FILE) in routes
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    answers = {}
    async with aiohttp.ClientSession(
        f"https://{identity.addresses[0]}", headers=headers
    ) as session:
        for method, path in [*routes, ("GET", "/"), ("GET", wire.JOIN.path)]:
            async with session.request(method, path, json={"repo": REPO}, ssl=pinned) as response:
                assert response.status == 401, (method, path)
                if method != "HEAD":
                    answers[method, path] = (await response.json())["error"]
    assert "no invitation" in answers.pop(("POST", wire.JOIN.path))
    return set(answers.values())


async def test_a_stranger_and_a_revoked_member_are_refused_on_every_route(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        invitation = hosted.invite("ada")
        for token in (None, "0" * 64, invitation.secret):
            (reason,) = await answers_on_every_route(hosted, token)
            assert "you are no member" in reason

        async with hosted.joining(invitation, "ada"):
            token = Membership.load(Home(tmp_path / "ada"), invitation.id).token
        hosted.members.revoke("Ada")

        (reason,) = await answers_on_every_route(hosted, token)
        assert "the membership of ada was revoked" in reason


async def test_an_invitation_admits_one_key_which_may_come_back(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        invitation = hosted.invite("ada")
        async with hosted.joining(invitation, "ada") as first:
            assert await first.repo() == REPO
        with pytest.raises(OperatorError, match="already used"):
            async with hosted.joining(invitation, "eve"):
                pass
        async with hosted.joining(invitation, "ada") as again:
            chain = await chain_of(again)
            neurons = await chain.neurons(await chain.finalized_block())

        assert [each.hotkey for each in neurons if not each.permit] == [await hotkey_of(first)]
        assert Target().in_home(tmp_path / "ada") == Target(membership=invitation.id)
        assert Target().in_home(tmp_path / "eve").is_devnet


async def test_of_several_that_race_for_one_invitation_one_gets_in(tmp_path):
    async def attempt(home):
        async with hosted.joining(invitation, home):
            return "in"

    async with hosted_in(tmp_path) as hosted:
        invitation = hosted.invite("ada")
        outcomes = await asyncio.gather(*map(attempt, "abcd"), return_exceptions=True)

    assert outcomes.count("in") == 1
    assert sum("already used" in str(each) for each in outcomes) == 3


async def test_an_invitation_that_expired_was_withdrawn_or_was_replaced_says_so(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        expired, withdrawn = hosted.invite("a", hours=0), hosted.invite("b")
        replaced, newer = hosted.invite("c"), hosted.invite("c")
        hosted.members.revoke("b")
        forged = replace(newer, secret="0" * 32)
        causes = {expired: "expired", withdrawn: "revoked", replaced: "revoked", forged: "not know"}
        for invitation, cause in causes.items():
            with pytest.raises(OperatorError, match=cause):
                async with hosted.joining(invitation, "guest"):
                    pass
        assert not hosted.members.joined()


async def test_a_guest_tells_another_host_nothing_and_tries_the_next_address(tmp_path):
    async with hosted_in(tmp_path / "right") as right, hosted_in(tmp_path / "wrong") as wrong:
        invitation, elsewhere, heard = right.invite("ada"), wrong.invite("x").addresses, []
        wrong.server.members.admit = wrong.server.members.identify = lambda *said: heard.append(
            said
        )

        with pytest.raises(OperatorError, match="is not the host that wrote the invitation"):
            async with right.joining(replace(invitation, addresses=elsewhere), "lost"):
                pass
        both = replace(invitation, addresses=(*elsewhere, *invitation.addresses))
        async with right.joining(both, "ada") as backend:
            assert await backend.hub(None).whoami() == "ada"

        assert not heard


async def test_the_host_speaks_nothing_in_the_clear(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        reader, writer = await asyncio.open_connection(*hosted.premises.bound)
        writer.write(b"POST /v1/welcome HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"HTTP" not in await reader.read()
        writer.close()


async def test_revoking_ends_a_node_that_would_ask_for_ever_and_frees_its_uid(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        other = await chain_of(await hosted.guest("bob"))
        await other.commit(b"here")
        with pytest.raises(OperatorError, match="membership of ada was revoked"):
            async with hosted.joining(hosted.invite("ada"), "ada") as backend:
                chain, hotkey = await chain_of(backend), await hotkey_of(backend)
                await chain.vouch_for("AdasPeer")
                await other.finalized_block()
                assert other.admits("AdasPeer")
                hosted.members.revoke("ada")
                await retry("read", chain.rules, 0.01, None)

        await other.commit(b"a block later")
        block = await other.finalized_block()
        assert hotkey not in [each.hotkey for each in await other.neurons(block)]
        assert not other.admits("AdasPeer")


async def test_a_role_is_the_hosts_to_give(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        miner, validator = await hosted.guest("ada"), await hosted.guest("val", RoleName.VALIDATOR)
        chain, hotkey = await chain_of(validator), await hotkey_of(validator, RoleName.VALIDATOR)
        neurons = await chain.neurons(await chain.finalized_block())

        assert [each.permit for each in neurons] == [True, False, True]
        assert neurons[2].hotkey == hotkey
        with pytest.raises(OperatorError, match="ada was invited as a miner"):
            await hotkey_of(miner, RoleName.VALIDATOR)


async def test_a_name_is_plain_and_not_taken(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        await hosted.guest("ada")
        for name in ("host", "", "../x", "a b", "José", "a" * 33, "ada"):
            with pytest.raises(OperatorError, match="choose"):
                hosted.invite(name)


async def test_secrets_are_closed_to_other_users_and_the_list_admits_nobody(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        invitation = hosted.invite("ada")
        async with hosted.joining(invitation, "ada"):
            kept = tmp_path / "ada" / "memberships" / f"{invitation.id}.json"
    listed = (hosted.home.host / "members.json").read_text()

    assert invitation.secret not in listed + kept.read_text()
    assert json.loads(kept.read_text())["token"] not in listed
    for path in (kept, hosted.home.host / "host.json", hosted.home.host / "tls.pem"):
        assert path.stat().st_mode & 0o077 == 0


async def test_a_guest_names_the_address_of_a_host_that_is_down(tmp_path):
    async with hosted_in(tmp_path) as hosted:
        invitation = hosted.invite("ada")
        await hosted.stop()
        with pytest.raises(OperatorError, match=f"does not answer at {invitation.addresses[0]}"):
            async with connect(Membership.for_invitation(hosted.home, invitation)):
                pass


async def test_idle_strangers_give_way_to_new_ones_and_never_displace_a_member(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("node.host.doorway.MAX_STRANGERS", 3)
    async with hosted_in(tmp_path) as hosted:
        hub = (await hosted.guest("ada")).hub(None)
        await hub.create("ada/ours")
        begun, go_on = asyncio.Event(), asyncio.Event()

        async def held(work):
            begun.set()
            await go_on.wait()
            return work()

        monkeypatch.setattr(hosted.server.files, "_in_turn", held)
        under_way = asyncio.create_task(hub.resolve("ada/ours"))
        await begun.wait()
        strangers = [await asyncio.open_connection(*hosted.premises.bound) for _ in range(8)]
        assert [await reader.read() for reader, _ in strangers[:5]] == [b""] * 5
        assert not any(reader.at_eof() for reader, _ in strangers[5:])
        go_on.set()
        assert await under_way
        assert await (await hosted.guest("bob")).repo() == REPO
        for _, writer in strangers:
            writer.close()


async def test_a_member_is_revoked_on_a_full_disk_and_its_peer_is_dropped(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with hosted_in(tmp_path) as hosted:
        other = await chain_of(await hosted.guest("bob"))
        async with hosted.joining(invitation := hosted.invite("ada"), "ada") as backend:
            await (await chain_of(backend)).vouch_for("AdasPeer")
        await hosted.guest("cy")
        monkeypatch.setattr("protocol.base.files.replace_durably", full)

        hosted.members.revoke("ada")

        await other.finalized_block()
        assert not other.admits("AdasPeer")
        assert [each.state for each in hosted.members.all()] == ["joined", "revoked", "joined"]
        with pytest.raises(OperatorError, match="membership of ada was revoked"):
            async with connect(Membership.load(Home(tmp_path / "ada"), invitation.id)):
                pass
