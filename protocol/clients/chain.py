"""The subnet on a Bittensor chain, through the official client.

Public endpoints allow about one request a second, so each method states its cost in RPCs.
Reading state at a block costs the client 2 more, once per block, to learn that block's runtime.
"""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import bittensor as bt
from bittensor import settings

from protocol.base.errors import OperatorError, RefusedError, UnavailableError
from protocol.base.interfaces import Neuron, SubnetRules, Written
from protocol.clients.wallet import Wallet

WEIGHTS_VERSION = 1
"""Sent with our weights. A subnet's owner shuts out older validators by requiring a higher one."""

_FIELD_BYTES = 128
_MAX_COMMITMENT_BYTES = 3 * _FIELD_BYTES
_RAO = 1e9
_KEPT_HASHES = 4096
# A write replaces the last, so one that was given up on must not surface long afterwards.
_ERA_BLOCKS = 8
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


class BittensorChain:
    """Connects on first use, and again after a failure. `timeout` bounds a read, in seconds."""

    def __init__(
        self,
        network: str,
        netuid: int,
        wallet: Wallet | None,
        *,
        cache: Path,
        substrate: bt.Substrate | None = None,
        timeout: float = 30.0,
    ) -> None:
        check_network(network)
        if not 0 <= netuid <= 0xFFFF:
            raise OperatorError(f"there is no subnet {netuid}; --netuid goes from 0 to 65535")
        # The client has no other way to be told, and would write to ~/.bittensor.
        os.environ["BITTENSOR_RUNTIME_CACHE_DIR"] = str(cache / "runtimes")
        os.environ["BTCLI_TOKEN_SYMBOLS_CACHE"] = str(cache / "token_symbols.json")
        self._network = network
        self._netuid = netuid
        self._wallet = wallet
        self._timeout = timeout
        self._connection = _Connection(network, substrate)
        self._subnet_exists = False
        self._finalized = -1
        self._hashes: dict[int, str] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.close()

    async def rules(self) -> SubnetRules:
        """2 RPCs."""
        async with self._attempt("read the subnet's rules") as substrate:
            graph = await self._metagraph(substrate, None)
            return SubnetRules(
                owner=str(graph["owner_hotkey"]),
                block_seconds=await substrate.block_time(),
                tempo=int(graph["tempo"]),
                commitment_quota=int(await substrate.query("Commitments", "MaxSpace")),
                weights_rate_limit=int(graph["weights_rate_limit"]),
                immunity_period=int(graph["immunity_period"]),
                commit_reveal=bool(graph["commit_reveal_weights_enabled"]),
            )

    async def finalized_block(self) -> int:
        """1 RPC, or 2 for a new block. It never goes back, even if an endpoint lags."""
        async with self._attempt("read the finalized block") as substrate:
            block = int(await substrate.finalized_block_number())
            self._finalized = max(self._finalized, block)
            return self._finalized

    async def block_hash(self, block: int) -> str:
        """No RPC for a finalized block that was asked for before; else 1 to 3."""
        if block in self._hashes:
            return self._hashes[block]
        async with self._attempt(f"read the hash of block {block}") as substrate:
            return await self._hash(substrate, block)

    async def neurons(self, block: int) -> Sequence[Neuron]:
        """1 RPC, and the block's hash."""
        async with self._attempt(f"read the neurons at block {block}") as substrate:
            graph = await self._metagraph(substrate, await self._hash(substrate, block))
            columns = ("hotkeys", "block_at_registration", "total_stake", "validator_permit")
            rows = zip(*(graph[column] for column in columns), strict=True)
            return [
                Neuron(uid, str(hotkey), int(registered_at), int(stake) / _RAO, bool(permit))
                for uid, (hotkey, registered_at, stake, permit) in enumerate(rows)
            ]

    async def commitments(self, block: int, hotkeys: Collection[str]) -> Mapping[str, Written]:
        """1 RPC, and the block's hash. The whole map would cost 2 for each 100 entries, and it
        keeps those of hotkeys that left long ago."""
        async with self._attempt(f"read the commitments at block {block}") as substrate:
            keys = [[self._netuid, hotkey] for hotkey in hotkeys]
            entries = await substrate.query_batch(
                "Commitments", "CommitmentOf", keys, await self._hash(substrate, block)
            )
            rows = zip(hotkeys, map(_parse, entries), strict=True)
            return {hotkey: written for hotkey, written in rows if written}

    async def commit(self, data: bytes) -> None:
        """About 8 RPCs."""
        hotkey = self._hotkey()
        if len(data) > _MAX_COMMITMENT_BYTES:
            raise RefusedError(
                f"a commitment holds {_MAX_COMMITMENT_BYTES} bytes, and this one has {len(data)}"
            )
        pieces = [data[at : at + _FIELD_BYTES] for at in range(0, len(data), _FIELD_BYTES)]
        call = bt.calls.Commitments.set_commitment(
            netuid=self._netuid, info={"fields": [{f"Raw{len(piece)}": piece} for piece in pieces]}
        )
        async with self._attempt("write our commitment", write=True) as substrate:
            result = await bt.Client(self._network, substrate=substrate).submit_call(
                call, hotkey, signer="hotkey", period=_ERA_BLOCKS, wait_for_finalization=False
            )
            _check_included(result)

    async def set_weights(self, weights: Mapping[int, float]) -> None:
        """About 25 RPCs, or 35 under commit-reveal, which the client picks by itself."""
        hotkey = self._hotkey()
        if not any(weights.values()) or not all(0 <= w < math.inf for w in weights.values()):
            raise RefusedError("weights must be finite, not negative and not all zero")
        intent = bt.SetWeights(
            netuid=self._netuid,
            uids=list(weights),
            weights=list(weights.values()),
            version_key=WEIGHTS_VERSION,
        )
        async with self._attempt("set weights", write=True) as substrate:
            # Naming the head makes the client learn its runtime once, not in 7 concurrent reads.
            graph = await self._metagraph(substrate, await substrate.block_hash())
            _check_may_weigh(graph, hotkey.ss58_address, weights)
            result = await bt.Client(self._network, substrate=substrate).execute(
                intent, hotkey, period=_ERA_BLOCKS, wait_for_finalization=False
            )
            _check_included(result)

    @asynccontextmanager
    async def _attempt(self, what: str, *, write: bool = False) -> AsyncIterator[bt.Substrate]:
        """Bound the body in time, and turn whatever the client raises into one of our errors."""
        seconds = self._timeout * (_TIMEOUTS_PER_WRITE if write else 1)
        generation = None
        try:
            async with asyncio.timeout(seconds):
                substrate = await self._connection.open()
                generation = self._connection.generation
                await self._check_subnet(substrate)
                yield substrate
        except RefusedError as error:
            raise RefusedError(f"cannot {what}: {error}") from None
        except OperatorError:
            raise
        except (bt.ChainError, bt.RpcPolicyError) as error:
            if write and isinstance(error, bt.ChainError) and error.code in _REFUSALS:
                raise RefusedError(f"cannot {what}: {error}") from error
            self._connection.answered_with_error(generation)
            raise UnavailableError(f"cannot {what}: {error}", _retry_after(error)) from error
        except Exception as error:
            # The client lets through the errors of its websocket and codec, and of any reply
            # that has the wrong shape; they share no base class.
            self._connection.drop(generation)
            cause = str(error) or f"no answer in {seconds:g} s"
            raise UnavailableError(f"cannot {what} on the chain: {cause}") from error
        self._connection.answered()

    async def _check_subnet(self, substrate: bt.Substrate) -> None:
        if not self._subnet_exists:
            if not await substrate.query("SubtensorModule", "NetworksAdded", [self._netuid]):
                raise self._no_subnet()
            self._subnet_exists = True

    async def _hash(self, substrate: bt.Substrate, block: int) -> str:
        if block in self._hashes:
            return self._hashes[block]
        # Decided before asking: a block may be replaced, and then finalized, while we wait.
        final = block <= self._finalized
        block_hash = await substrate.block_hash(block)
        if final:
            self._hashes[block] = block_hash
            if len(self._hashes) > _KEPT_HASHES:
                del self._hashes[next(iter(self._hashes))]
        return block_hash

    async def _metagraph(self, substrate: bt.Substrate, block_hash: str | None) -> dict[str, Any]:
        graph = await substrate.runtime_call(
            "SubnetInfoRuntimeApi", "get_metagraph", [self._netuid], block_hash
        )
        if graph is None:
            raise self._no_subnet()
        return dict(graph)

    def _no_subnet(self) -> OperatorError:
        return OperatorError(
            f"there is no subnet {self._netuid} on {self._network}; check --netuid and --network"
        )

    def _hotkey(self) -> Any:
        if self._wallet is None:
            raise OperatorError("writing to the chain takes a hotkey; name one with --wallet")
        return self._wallet.hotkey


class _Connection:
    """One substrate at a time, shared by concurrent calls."""

    def __init__(self, network: str, substrate: bt.Substrate | None) -> None:
        self.generation = 0
        """Counts connections, so that a late failure of an old one spares the new one."""
        self._network = network
        self._given = substrate
        self._substrate: bt.Substrate | None = None
        self._errors = 0
        self._connecting = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    async def open(self) -> bt.Substrate:
        async with self._connecting:
            if self._substrate is None:
                if self._given is not None and self._closing:
                    # A given substrate is opened again, so its closing must be over.
                    await asyncio.wait(self._closing)
                substrate = self._given or _Websocket(self._network)
                try:
                    await substrate.connect()
                except BaseException:
                    self._start_closing(substrate)
                    raise
                self._substrate = substrate
                self.generation += 1
            return self._substrate

    def answered(self) -> None:
        self._errors = 0

    def answered_with_error(self, generation: int | None) -> None:
        """One error says little about the connection, but a dead one also reports itself so."""
        self._errors += 1
        if self._errors >= _ERRORS_BEFORE_RECONNECT:
            self.drop(generation)

    def drop(self, generation: int | None) -> None:
        if generation == self.generation and self._substrate is not None:
            self._start_closing(self._substrate)
            self._substrate, self._errors = None, 0

    async def close(self) -> None:
        self.drop(self.generation)
        if self._closing:
            _, stuck = await asyncio.wait(self._closing, timeout=_CLOSE_WAIT_SECONDS)
            for closing in stuck:
                closing.cancel()

    def _start_closing(self, substrate: bt.Substrate) -> None:
        # Closing a half-dead socket takes long, and cutting that short would leave it open.
        closing = asyncio.create_task(_close(substrate))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


class _Websocket(bt.RpcSubstrate):
    """The client's own backend, which forgets a connection that is cancelled while it opens."""

    def __init__(self, network: str) -> None:
        public = network == "finney"
        super().__init__(
            settings.resolve_endpoint(network)[1],
            fallback_endpoints=settings.default_fallback_endpoints(network) if public else [],
            archive_endpoints=settings.default_archive_endpoints(network) if public else [],
        )
        self._opened: list[Any] = []

    def _interface(self, endpoint: str, fallbacks: list[str]) -> Any:
        self._opened.append(super()._interface(endpoint, fallbacks))
        return self._opened[-1]

    async def close(self) -> None:
        await asyncio.gather(*(opened.close() for opened in self._opened), return_exceptions=True)


async def _close(substrate: bt.Substrate) -> None:
    with suppress(TimeoutError, OSError, bt.BittensorError):
        async with asyncio.timeout(_CLOSE_LIMIT_SECONDS):
            await substrate.close()


def _parse(entry: Any) -> Written | None:
    """None unless it is plain bytes: any hotkey may also commit hashes, flags and timelocks."""
    try:
        data = b""
        for field in entry["info"]["fields"]:
            ((kind, value),) = field.items()
            piece = bytes.fromhex(value.removeprefix("0x")) if value else b""
            if kind != f"Raw{len(piece)}":
                return None
            data += piece
        return Written(int(entry["block"]), data)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _check_may_weigh(graph: Mapping[str, Any], hotkey: str, weights: Mapping[int, float]) -> None:
    """Under commit-reveal the chain would accept these mistakes, and drop the weights later."""
    hotkeys = list(graph["hotkeys"])
    if hotkey not in hotkeys:
        raise RefusedError(f"hotkey {hotkey} is not registered")
    if not graph["validator_permit"][hotkeys.index(hotkey)]:
        raise RefusedError(f"hotkey {hotkey} has no validator permit; it needs more stake")
    if graph["weights_version"] > WEIGHTS_VERSION:
        raise RefusedError(
            f"the subnet requires weights version {graph['weights_version']}, "
            f"and this node has {WEIGHTS_VERSION}; upgrade it"
        )
    if unknown := sorted(uid for uid in weights if not 0 <= uid < len(hotkeys)):
        raise RefusedError(f"UID {unknown[0]} does not exist")


def _check_included(result: bt.ExtrinsicResult) -> None:
    if not result.success and result.block_hash is not None:
        raise RefusedError(result.message)
    # What never reached a block may have been refused, or only dropped from the pool.
    result.raise_for_failure()


def _retry_after(error: Exception) -> float | None:
    seconds = str(error.retry_after) if isinstance(error, bt.RpcPolicyError) else ""
    return float(seconds) if seconds.isdecimal() else None
