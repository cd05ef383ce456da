"""A transport that admits only members."""

import pytest

from protocol.base.errors import RefusedError
from tests.protocol.clients.p2p.peers import peers_in, ss58, until


async def test_whoever_is_no_member_gets_no_answer_no_entry_and_no_call(tmp_path):
    members = set()
    async with peers_in(tmp_path) as peers:
        ours, theirs = await peers.start(1, admits=members.__contains__), await peers.start(2)
        await ours.publish("topic", b"secret", 60)

        await theirs.meet([ours.address])
        assert await theirs.lookup("topic", [ss58(1)]) == {}
        with pytest.raises(RefusedError, match="does not know us as a member"):
            await theirs.call(ours.address, b"hello", 10)
        with pytest.raises(RefusedError, match="no member of this private run"):
            await ours.call(theirs.address, b"hello", 10)

        members.add(theirs.address.peer_id)
        assert await theirs.call(ours.address, b"hello", 10) == b"hello"
        await until(lambda: theirs.lookup("topic", [ss58(1)]))
