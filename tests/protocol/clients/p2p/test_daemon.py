import asyncio
import logging
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from protocol.base.errors import OperatorError
from protocol.clients.p2p.addresses import announced, best_first
from protocol.clients.p2p.daemon import ensure_identity
from tests.protocol.clients.p2p.peers import free_port, peers_in, port_of, until


def socket_files(*processes):
    paths = {each.laddr for process in processes for each in process.net_connections("unix")}
    return [Path(path) for path in paths if "hivemind" in path]


def test_an_identity_is_private_and_kept_unless_it_is_corrupt(tmp_path, caplog):
    path = tmp_path / "new" / "identity"
    ensure_identity(path)
    key = path.read_bytes()
    ensure_identity(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777, caplog.text) == (key, 0o600, "")
    for corrupt in (b"", key[:-1], key[:-1] + bytes([key[-1] ^ 1])):
        caplog.clear()
        path.write_bytes(corrupt)
        ensure_identity(path)
        assert "corrupt" in caplog.text
        assert path.read_bytes() != corrupt


def test_addresses_come_best_first_and_at_most_four():
    hosts = ["127.0.0.1", "10.0.0.2", "93.184.215.14", "172.17.0.1", "192.168.1.5"]
    assert best_first((host, 5) for host in hosts[:3]) == tuple(
        f"/ip4/{host}/tcp/5" for host in hosts[2::-1]
    )
    assert len(best_first((host, 5) for host in hosts)) == 4
    assert announced("2001:db8::1", 5) == "/ip6/2001:db8::1/tcp/5"
    assert announced("node.example.org", 5) == "/dns/node.example.org/tcp/5"


def test_importing_hivemind_leaves_logging_alone():
    assert logging.getLevelName(logging.WARNING) == "WARNING"
    assert logging.getLogger("hivemind").propagate
    assert not logging.getLogger("hivemind").handlers


@pytest.mark.parametrize(
    "options",
    [
        {"port": 70_000},
        {"host": "localhost"},
        {"announce": ("two words", 5)},
        {"announce": ("0.0.0.0", 5)},
        {"announce": ("127.0.0.1", 0)},
        {"announce": ("127.0.0.1", 5), "port": None},
    ],
)
async def test_a_wrong_option_is_the_operators_to_mend(tmp_path, options):
    async with peers_in(tmp_path) as peers:
        with pytest.raises(OperatorError):
            await peers.start(1, **options)


async def test_a_port_that_another_node_holds_is_refused(tmp_path):
    async with peers_in(tmp_path) as peers:
        first = await peers.start(1)
        with pytest.raises(OperatorError, match="in use"):
            await peers.start(2, port=port_of(first))


async def test_an_announced_name_is_the_address_and_can_be_called(tmp_path):
    async with peers_in(tmp_path) as peers:
        a, port = await peers.start(1), free_port()
        b = await peers.start(2, port=port, announce=("localhost", port))
        assert b.address.multiaddrs == (f"/dns/localhost/tcp/{port}",)
        assert await a.call(b.address, b"1", 1) == b"1"


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.soak)])
async def test_closing_leaves_nothing_and_lets_the_blocks_error_through(tmp_path, frozen):
    async with peers_in(tmp_path) as peers:
        tasks = asyncio.all_tasks()
        with pytest.raises(KeyError):
            async with peers.running(1):
                (daemon,) = peers.daemons(1)
                files = socket_files(daemon, psutil.Process())
                if frozen:
                    daemon.suspend()
                raise KeyError
        assert not daemon.is_running()
        assert len(files) == 2
        assert not any(path.exists() for path in files)
        await until(lambda: asyncio.all_tasks() <= tasks)


async def test_a_cancelled_start_leaves_no_daemon(tmp_path):
    async with peers_in(tmp_path) as peers:
        starting = asyncio.create_task(peers.start(1))
        await until(lambda: peers.daemons(1))
        starting.cancel()
        await asyncio.wait([starting])
        assert starting.cancelled()
        await until(lambda: not peers.daemons(1))


async def test_a_killed_daemon_comes_back_at_the_same_address(tmp_path, caplog):
    async with peers_in(tmp_path) as peers:
        a, b = await peers.start(1), await peers.start(2)
        (daemon,) = peers.daemons(2)
        daemon.kill()
        await until(lambda: not daemon.is_running())
        await until(lambda: a.call(b.address, b"1", 1))
        assert await b.call(a.address, b"2", 1) == b"2"
    assert ["restarting" in record.message for record in caplog.records] == [True]


@pytest.mark.soak
async def test_a_daemon_that_cannot_come_back_interrupts_the_block(tmp_path):
    async with peers_in(tmp_path) as peers:
        with pytest.raises(OperatorError, match=r"could not be restarted.*in use"):
            async with peers.running(1) as a:
                (daemon,) = peers.daemons(1)
                daemon.kill()
                await until(lambda: not daemon.is_running())
                with socket.create_server(("127.0.0.1", port_of(a))):
                    await asyncio.Future()


@pytest.mark.soak
async def test_ctrl_c_is_quiet_and_kill_9_takes_the_daemon_too(tmp_path):
    script = """
import asyncio, os, pathlib, signal, sys
from protocol.clients.p2p import open_transport
async def main():
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    for _ in range(2):
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop.set)
        async with open_transport(None, pathlib.Path(sys.argv[1])):
            print("up", flush=True)
            await stop.wait()
            await asyncio.sleep(0.1)
asyncio.run(main())
"""
    async with peers_in(tmp_path) as peers:
        pipe = asyncio.subprocess.PIPE
        command = [sys.executable, "-c", script, peers.identity(1)]
        child = await asyncio.create_subprocess_exec(
            *command, stdout=pipe, stderr=pipe, start_new_session=True
        )
        try:
            assert await child.stdout.readline() == b"up\n"
            os.killpg(child.pid, signal.SIGINT)
            assert await child.stdout.readline() == b"up\n"
            (daemon,) = peers.daemons(1)
            files = socket_files(daemon, psutil.Process(child.pid))
        finally:
            child.kill()
        assert await child.stderr.read() == b""
        await child.wait()
        await until(
            lambda: not daemon.as_dict(["cmdline"])["cmdline"] if daemon.is_running() else 1
        )
        for path in files:
            path.unlink(missing_ok=True)
