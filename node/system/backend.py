"""A run's chain, Hub and wallet, behind one interface. The command line chooses the public ones, a
devnet's or a private host's and hands them down, so that no other code has to know which it got."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol

from pydantic import TypeAdapter, ValidationError

from node.system.home import Home
from node.system.keys import open_choice
from node.system.settings import RoleName, Target, WalletChoice
from protocol.base.errors import (
    InvalidError,
    NotFoundError,
    OperatorError,
    RefusedError,
    UnavailableError,
)
from protocol.base.files import write_atomically
from protocol.base.interfaces import Chain, Hub, Written
from protocol.base.retry import retry
from protocol.base.schema import RepoId
from protocol.base.signing import digest_of
from protocol.clients.chain import BittensorChain
from protocol.clients.hub import HuggingFaceHub
from protocol.clients.wallet import Wallet
from protocol.commitments import Pin
from protocol.commitments.owner import ownership_problem
from protocol.run import Run
from protocol.upgrade.run import OldRun, read_any_run, upgrade_needed

log = logging.getLogger(__name__)

START_ATTEMPTS = 4
DEVNET_NETWORK = "devnet"
"""The `network` in the spec of a run that no public chain knows."""
PRIVATE_NETWORK = "private"


class Guard(Protocol):
    """Keeps strangers out of a private run's peer-to-peer traffic."""

    def admits(self, peer_id: str) -> bool: ...

    async def vouch_for(self, peer_id: str) -> None:
        """This peer is ours, so other members should admit it."""


class Backend(Protocol):
    @property
    def guard(self) -> Guard | None:
        """None if the run is open to all."""

    @property
    def is_loopback(self) -> bool: ...

    async def repo(self) -> str: ...

    async def wallet(self, choice: WalletChoice, role: RoleName) -> Wallet: ...

    def hub(self, wallet: Wallet | None) -> Hub: ...

    def chain(
        self, network: str, netuid: int, wallet: Wallet | None
    ) -> AbstractAsyncContextManager[Chain]: ...


OpenBackend = Callable[[Home, Target], AbstractAsyncContextManager[Backend]]


class PublicBackend:
    guard = None
    is_loopback = False

    def __init__(self, home: Home, target: Target) -> None:
        self._home = home
        self._target = target

    async def repo(self) -> str:
        target = self._target
        if target.repo:
            return target.repo
        if target.netuid is None:
            raise OperatorError("--network alone names no run; add --repo, or --netuid")
        async with self.chain("finney", target.netuid, None) as chain:
            owner = (await chain.rules()).owner
            written = (await chain.commitments(await chain.finalized_block(), [owner])).get(owner)
        pin = Pin.parse(written.data) if written else None
        if pin is None:
            raise OperatorError(f"subnet {target.netuid}'s owner has named no run; give --repo")
        return pin.repo

    async def wallet(self, choice: WalletChoice, role: RoleName) -> Wallet:
        return open_choice(choice)

    def hub(self, wallet: Wallet | None) -> Hub:
        return HuggingFaceHub(None, None)

    def chain(self, network: str, netuid: int, wallet: Wallet | None) -> BittensorChain:
        """`--network` may name another endpoint of the run's chain, such as one's own node."""
        if network == DEVNET_NETWORK:
            raise OperatorError("that run lives on a devnet; join it with --devnet URL")
        if network == PRIVATE_NETWORK:
            raise OperatorError("that run is private; ask its host for an invitation")
        if self._target.netuid not in (None, netuid):
            raise OperatorError(f"the run is on subnet {netuid}; correct or drop --netuid")
        return BittensorChain(
            self._target.network or network, netuid, wallet, cache=self._home.cache
        )


def check_repo(repo: str | None, flag: str) -> None:
    try:
        TypeAdapter(RepoId | None).validate_python(repo)
    except ValidationError:
        raise OperatorError(f"{flag} {repo!r} is no Hub repo; write it as OWNER/NAME") from None


async def find_run(home: Home, hub: Hub, repo: str, *, to_read: bool = False) -> Run:
    """Reads the run from the Hub or, if the Hub is down, from the copy that we last saved.

    A run that needs `node upgrade` is refused, unless it is only `to_read`.
    """
    copy = home.cache / "runs" / digest_of(repo.encode())[:16]

    async def attempt() -> Run:
        try:
            run = await read_any_run(hub, repo, await hub.resolve(repo))
            if run.repo != repo:
                raise InvalidError(f"this is a copy of the run in {run.repo}")
        except (NotFoundError, RefusedError, InvalidError) as error:
            raise OperatorError(
                f"{repo} holds no run that we can read ({error}); check --repo"
            ) from None
        if isinstance(run, OldRun) and not to_read:
            raise OperatorError(upgrade_needed(repo))
        return run

    try:
        run = await retry("read the run", attempt, 1.0, 1 if copy.exists() else START_ATTEMPTS)
    except UnavailableError as error:
        with suppress(OSError, InvalidError):
            seal, _, text = copy.read_bytes().partition(b"\n")
            run = Run(text, seal)
            log.warning(
                "the run's repo is not answering (%s); using our copy of the run spec", error
            )
            return run
        raise OperatorError(
            f"cannot read {repo}: {error}; check the network, and try again"
        ) from None
    with suppress(OSError):
        write_atomically(copy, run.genesis.blob + b"\n" + run.text, durable=False)
    return run


async def read_ownership_problem(run: Run, owner: str, chain: Chain) -> str | None:
    async def attempt() -> Mapping[str, Written]:
        return await chain.commitments(await chain.finalized_block(), [owner])

    if owner == run.owner:
        return None
    return ownership_problem(
        run, owner, await retry("read the run's blocks", attempt, 1.0, START_ATTEMPTS)
    )
