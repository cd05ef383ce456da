import asyncio

import pytest

from protocol.base.errors import InvalidError, RefusedError
from protocol.base.interfaces import Address, Reach
from protocol.swarm.requests import Kind, Request
from validator.judging.dial_back import (
    AT_ONCE,
    PER_ADDRESS,
    PER_WINDOW,
    WINDOW_SECONDS,
    DialBack,
    Sighting,
)


class Switchboard:
    """A transport that opens no socket. A caller's peer id is the address that it calls from."""

    def __init__(self, own="/ip4/10.0.0.1/tcp/7575"):
        self.address = Address("us", (own,))
        self.knocks = []
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def origin(self, peer_id):
        return peer_id

    async def check_port(self, peer_id, ip, port):
        self.knocks.append((peer_id, ip, port))
        await self.may_answer.wait()
        return Reach.SAME_PEER


async def ask(dial_back, caller, port=4001):
    reply = await dial_back.answer(caller, Request(Kind.DIAL_BACK, round=port))
    return Sighting.model_validate_json(reply)


async def test_only_the_callers_own_address_is_dialled_and_it_is_told_which():
    board = Switchboard()
    sighting = await ask(DialBack(board), "10.0.0.2")
    assert board.knocks == [("10.0.0.2", "10.0.0.2", 4001)]
    assert (str(sighting.address), sighting.reach) == ("10.0.0.2", Reach.SAME_PEER)


async def test_no_port_means_no_dial():
    board = Switchboard()
    assert (await ask(DialBack(board), "10.0.0.2", port=0)).reach is None
    with pytest.raises(InvalidError):
        await ask(DialBack(board), "10.0.0.2", port=65536)
    assert not board.knocks


@pytest.mark.parametrize(
    ("own", "caller"),
    [("/dns/validator.example/tcp/7575", "172.17.0.1"), ("/ip4/10.0.0.1/tcp/7575", "127.0.0.1")],
)
async def test_a_caller_that_seems_nearer_than_our_own_address_is_not_dialled(own, caller):
    board = Switchboard(own)
    with pytest.raises(RefusedError, match="inside its own network"):
        await ask(DialBack(board), caller)
    assert not board.knocks


@pytest.mark.parametrize("caller", ["10.0.0.2".format, "fd00::{}".format])
async def test_one_customer_gets_a_few_answers_a_minute(caller):
    clock = [0.0]
    dial_back = DialBack(Switchboard(), lambda: clock[0])
    for number in range(PER_ADDRESS):
        await ask(dial_back, caller(number))
    with pytest.raises(RefusedError, match="too often"):
        await ask(dial_back, caller(99))
    await ask(dial_back, "10.0.0.3")
    clock[0] += WINDOW_SECONDS
    await ask(dial_back, caller(99))


async def test_all_callers_together_are_limited():
    dial_back = DialBack(Switchboard(), lambda: 0.0)
    for number in range(PER_WINDOW):
        await ask(dial_back, f"10.0.1.{number}")
    with pytest.raises(RefusedError, match="too many"):
        await ask(dial_back, "10.0.2.1")


async def test_only_a_few_dials_run_at_once():
    board = Switchboard()
    board.may_answer.clear()
    dial_back = DialBack(board)
    slow = [asyncio.create_task(ask(dial_back, f"10.0.1.{n}")) for n in range(AT_ONCE)]
    while len(board.knocks) < AT_ONCE:
        await asyncio.sleep(0)
    with pytest.raises(RefusedError, match="too many"):
        await ask(dial_back, "10.0.2.1")
    board.may_answer.set()
    await asyncio.gather(*slow)
    await ask(dial_back, "10.0.2.1")
