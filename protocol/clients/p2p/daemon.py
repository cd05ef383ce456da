"""hivemind's libp2p daemon, p2pd, kept running under one identity and one port."""

import asyncio
import logging
import math
import os
import resource
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hivemind.p2p import P2P, P2PDaemonError
from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo
from hivemind.proto import crypto_pb2

from protocol.base.errors import OperatorError
from protocol.base.files import replacing
from protocol.base.interfaces import Address
from protocol.base.sockets import Listener
from protocol.base.tasks import in_background
from protocol.clients.p2p import addresses

log = logging.getLogger(__name__)

StreamHandler = Callable[[StreamInfo, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

DAEMON_ERRORS = (P2PDaemonError, OSError, EOFError)
"""What talking to p2pd raises when it, or the peer behind it, is gone."""

_START_SECONDS = 60
_STOP_SECONDS = 1.0
_RESTART_PAUSES = (0.5, 1.0, 2.0)
_ASKED_TO_STOP = (0, -signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM)

_SEED_BYTES = 32
_BACKLOG = 8192
_MAC_OPEN_FILES = 10_240
"""macOS has no hard limit, but may refuse a higher soft one."""
_CONNECTIONS = {"connLo": 3072, "connHi": 4096}
"""p2pd's limits on open connections. They allow for two to each of 1,024 members, since both sides
may dial at once."""
_CONFIG = Path(__file__).with_name("p2pd.json")


class _P2P(P2P):  # type: ignore[misc]
    """Adds what hivemind's public interface lacks. It uses private names, so hivemind's version is
    pinned."""

    _child: asyncio.subprocess.Process
    """p2pd itself, which we watch to learn that it has died."""

    @staticmethod
    def _make_process_args(*args: Any, **flags: Any) -> Any:
        # p2pd's flag can only turn the relay on, and it is on by default. A file turns it off.
        return P2P._make_process_args(*args, f=_CONFIG, **_CONNECTIONS, **flags)

    def _start_listening(self) -> None:
        """p2pd connects to us for each incoming stream, and drops the stream if it cannot.

        With asyncio's backlog of 100, a moment's pause of our loop would lose most of a subnet.
        """

        async def listen() -> None:
            handler, path = self._client.control._handler, self._client_listen_maddr["unix"]
            with Listener(socket.AF_UNIX) as sock:
                sock.bind(path)
                async with await asyncio.start_unix_server(handler, sock=sock, backlog=_BACKLOG):
                    await asyncio.Future()

        self._listen_task = in_background("the listener for peers", listen())


class Daemon:
    address: Address
    _p2p: _P2P

    def __init__(
        self, identity: Path, host: str, port: int | None, announce: tuple[str, int] | None
    ) -> None:
        if announce is not None and port is None:
            raise OperatorError(
                "An outside address needs an inbound port. Give a port, or no outside address."
            )
        self._identity = identity
        self._host = host
        self._port = port
        self._announced = [addresses.announced(*announce)] if announce else []
        self._handlers: dict[str, StreamHandler] = {}
        self.died_at = -math.inf
        """When p2pd last ended by itself, by `time.monotonic`."""

    @property
    def control_socket(self) -> str:
        return str(self._p2p.daemon_listen_maddr["unix"])

    async def start(self) -> None:
        # Each stream is a socket, and a full subnet needs more than the usual 1,024 files.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        soft = _MAC_OPEN_FILES if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, most))
        self._p2p = await self._launch()
        multiaddrs = tuple(self._announced)
        if self._port is not None and not multiaddrs:
            visible = (str(each).split("/p2p/")[0] for each in await self._p2p.get_visible_maddrs())
            endpoints = [each for each in map(addresses.endpoint_of, visible) if each]
            self._port = endpoints[0][1]
            multiaddrs = addresses.best_first(endpoints)
        self.address = Address(str(self._p2p.peer_id), multiaddrs)

    async def handle(self, protocol: str, handler: StreamHandler) -> None:
        self._handlers[protocol] = handler
        # If p2pd has just died, the restart registers the handler.
        with suppress(OSError, EOFError):
            await self._p2p.add_binary_stream_handler(protocol, handler)

    async def keep_running(self) -> NoReturn:
        while True:
            status = await self._p2p._child.wait()
            self.died_at = time.monotonic()
            # Ctrl-C and torchrun signal the whole process group. Then we are stopping too.
            level = logging.DEBUG if status in _ASKED_TO_STOP else logging.WARNING
            log.log(level, "p2pd ended with status %d; restarting it", status)
            await self.stop()
            await self._restart()

    async def stop(self) -> None:
        process = self._p2p._child
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    await self._p2p.shutdown()
        finally:
            Path(self.control_socket).unlink(missing_ok=True)
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    async def _restart(self) -> None:
        for pause in _RESTART_PAUSES:
            await asyncio.sleep(pause)
            try:
                self._p2p = await self._launch()
                break
            except OperatorError as error:
                failure = error
        else:
            raise OperatorError(f"p2pd ended and could not be restarted. {failure}") from failure
        if str(self._p2p.peer_id) != self.address.peer_id:
            raise OperatorError(f"{self._identity} changed while the node ran. Start it again.")
        for protocol, handler in list(self._handlers.items()):
            await self.handle(protocol, handler)

    async def _launch(self) -> _P2P:
        ensure_identity(self._identity)
        listen = []
        if self._port is not None:
            free = addresses.check_free(self._host, self._port)
            # p2pd picks a port without a race, but once it announces another it never says which.
            if self._announced:
                self._port = free
            listen = [addresses.multiaddr_of(self._host, self._port)]
        # Otherwise peers dial from their listening ports, and two that dial each other at the
        # same moment get one TCP connection on which both act as the TLS client.
        os.environ.setdefault("LIBP2P_TCP_REUSEPORT", "false")
        launch: asyncio.Task[_P2P] = asyncio.create_task(
            _P2P.create(
                identity_path=str(self._identity),
                host_maddrs=listen,
                announce_maddrs=self._announced,
                no_listen=not listen,
                nat_port_map=False,
                auto_nat=False,
                use_relay=False,
                check_if_identity_free=False,
                conn_manager=True,
                # libp2p's own DHT would dial dead peers, and so start their back-off.
                dht_mode="client",
                startup_timeout=_START_SECONDS,
            )
        )
        try:
            return await asyncio.shield(launch)
        except asyncio.CancelledError:
            await _undo(launch)
            raise
        except DAEMON_ERRORS as error:
            raise OperatorError(
                f"hivemind's p2pd did not start: {error}. "
                "Check that /tmp is writable and that hivemind was installed for this platform."
            ) from error


async def _undo(launch: asyncio.Task[_P2P]) -> None:
    """Cleans up after a cancelled launch. It first lets the launch finish, because one that is
    cancelled half-way leaves p2pd running until garbage collection."""
    with suppress(*DAEMON_ERRORS):
        async with asyncio.timeout(_STOP_SECONDS):
            await (await launch).shutdown()


def ensure_identity(path: Path) -> None:
    """Keep or make the Ed25519 key at `path`, so that a restarted node keeps its peer id."""
    try:
        if path.exists():
            if _is_whole(path.read_bytes()):
                return
            log.warning("The identity in %s is corrupt; this node gets a new peer id", path)
        with replacing(path) as draft:
            draft.touch(mode=0o600)
            draft.write_bytes(_encode(Ed25519PrivateKey.generate()))
    except OSError as error:
        raise OperatorError(
            f"Cannot keep the node's identity in {path}: {error.strerror}. "
            "Give the node a home that it can write to, with free space."
        ) from error


def _encode(key: Ed25519PrivateKey) -> bytes:
    pair = key.private_bytes_raw() + key.public_key().public_bytes_raw()
    message = crypto_pb2.PrivateKey(key_type=crypto_pb2.KeyType.Ed25519, data=pair)
    return bytes(message.SerializeToString())


def _is_whole(data: bytes) -> bool:
    # The file ends in the seed and the public key, so the seed alone must reproduce all of it.
    seed = data[-2 * _SEED_BYTES : -_SEED_BYTES]
    return len(seed) == _SEED_BYTES and data == _encode(Ed25519PrivateKey.from_private_bytes(seed))
