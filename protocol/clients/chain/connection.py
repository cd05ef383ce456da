"""One connection to a subnet's chain, on which every call is bounded and fails in our terms."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import bittensor as bt

from protocol.base.errors import NotSentError, OperatorError, RefusedError, UnavailableError
from protocol.clients.chain.websocket import Websocket

# With the default timeout a write waits for 10 blocks, by when its era has ended.
_TIMEOUTS_PER_WRITE = 4
_CLOSE_WAIT_SECONDS = 2.0
_CLOSE_LIMIT_SECONDS = 30.0
_ERRORS_BEFORE_RECONNECT = 3
_REFUSALS = frozenset(
    {
        bt.ErrorCode.DISABLED,
        bt.ErrorCode.INSUFFICIENT_BALANCE,
        bt.ErrorCode.INVALID_ARGUMENT,
        bt.ErrorCode.LIMIT_EXCEEDED,
        bt.ErrorCode.NOT_AUTHORIZED,
        bt.ErrorCode.NOT_REGISTERED,
        bt.ErrorCode.RATE_LIMITED,
    }
)


def check_network(name: str) -> None:
    if name in ("finney", "test", "local"):
        return
    with suppress(ValueError):
        url = urlsplit(name)
        if name.startswith(("ws://", "wss://")) and url.hostname and url.port != 0:
            return
    raise OperatorError(
        f"unknown network {name!r}; use finney, test, local, or a ws:// or wss:// address"
    )


class Connection:
    """One substrate at a time, shared by concurrent calls."""

    def __init__(
        self, network: str, netuid: int, substrate: bt.Substrate | None, timeout: float
    ) -> None:
        check_network(network)
        if not 0 <= netuid <= 0xFFFF:
            raise OperatorError(f"there is no subnet {netuid}; --netuid goes from 0 to 65535")
        self.network = network
        self.netuid = netuid
        self._timeout = timeout
        self._subnet_exists = False
        self._generation = 0
        """Counts connections, so that a late failure of an old one spares the new one."""
        self._given = substrate
        self._substrate: bt.Substrate | None = None
        self._errors = 0
        self._connecting = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def attempt(self, what: str, *, write: bool = False) -> AsyncIterator[bt.Substrate]:
        """Bound the body in time, and turn whatever the client raises into one of our errors."""
        seconds = self._timeout * (_TIMEOUTS_PER_WRITE if write else 1)
        generation = None
        failure: type[UnavailableError] = NotSentError if write else UnavailableError
        try:
            async with asyncio.timeout(seconds):
                substrate = await self._open()
                generation = self._generation
                await self._check_subnet(substrate)
                failure = UnavailableError
                yield substrate
        except RefusedError as error:
            raise RefusedError(f"cannot {what}: {error}") from None
        except NotSentError as error:
            self._answered_with_error(generation)
            raise NotSentError(f"cannot {what}: {error}") from error
        except OperatorError:
            raise
        except (bt.ChainError, bt.RpcPolicyError) as error:
            if write and isinstance(error, bt.ChainError) and error.code in _REFUSALS:
                raise RefusedError(f"cannot {what}: {error}") from error
            self._answered_with_error(generation)
            raise failure(f"cannot {what}: {error}", _retry_after(error)) from error
        except Exception as error:
            # The client lets through the errors of its websocket and codec, and of any reply
            # that has the wrong shape; they share no base class.
            self._drop(generation)
            cause = str(error) or f"no answer in {seconds:g} s"
            raise failure(f"cannot {what} on the chain: {cause}") from error
        self._errors = 0

    async def metagraph(self, substrate: bt.Substrate, block_hash: str | None) -> dict[str, Any]:
        graph = await substrate.runtime_call(
            "SubnetInfoRuntimeApi", "get_metagraph", [self.netuid], block_hash
        )
        if graph is None:
            raise self._no_subnet()
        return dict(graph)

    def _no_subnet(self) -> OperatorError:
        return OperatorError(
            f"there is no subnet {self.netuid} on {self.network}; check --netuid and --network"
        )

    async def _check_subnet(self, substrate: bt.Substrate) -> None:
        if not self._subnet_exists:
            if not await substrate.query("SubtensorModule", "NetworksAdded", [self.netuid]):
                raise self._no_subnet()
            self._subnet_exists = True

    async def _open(self) -> bt.Substrate:
        async with self._connecting:
            if self._substrate is None:
                if self._given is not None and self._closing:
                    # A given substrate is opened again, so its closing must be over.
                    await asyncio.wait(self._closing)
                substrate = self._given or Websocket(self.network)
                try:
                    await substrate.connect()
                except BaseException:
                    self._start_closing(substrate)
                    raise
                self._substrate = substrate
                self._generation += 1
            return self._substrate

    def _answered_with_error(self, generation: int | None) -> None:
        """One error says little about the connection, but a dead one also reports itself so."""
        self._errors += 1
        if self._errors >= _ERRORS_BEFORE_RECONNECT:
            self._drop(generation)

    def _drop(self, generation: int | None) -> None:
        if generation == self._generation and self._substrate is not None:
            self._start_closing(self._substrate)
            self._substrate, self._errors = None, 0

    async def close(self) -> None:
        self._drop(self._generation)
        if self._closing:
            _, stuck = await asyncio.wait(self._closing, timeout=_CLOSE_WAIT_SECONDS)
            for closing in stuck:
                closing.cancel()

    def _start_closing(self, substrate: bt.Substrate) -> None:
        # Closing a half-dead socket takes long, and cutting that short would leave it open.
        closing = asyncio.create_task(_close(substrate))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


async def _close(substrate: bt.Substrate) -> None:
    with suppress(TimeoutError, OSError, bt.BittensorError):
        async with asyncio.timeout(_CLOSE_LIMIT_SECONDS):
            await substrate.close()


def _retry_after(error: Exception) -> float | None:
    seconds = str(error.retry_after) if isinstance(error, bt.RpcPolicyError) else ""
    return float(seconds) if seconds.isdecimal() else None
