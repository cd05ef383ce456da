"""The `Backend` of a private run, and joining one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    nullcontext,
)
from typing import TypeVar
from urllib.parse import urlsplit

from node.host import wire
from node.host.clients import PrivateChain, PrivateHub
from node.host.identity import Identity
from node.host.invitation import Invitation
from node.host.link import Link, WrongHostError
from node.host.mark import Mark
from node.host.members import HOST_NAME, NoMemberError
from node.host.membership import Membership, make_default
from node.system.backend import Guard
from node.system.home import Home
from node.system.settings import RoleName, WalletChoice, is_loopback
from protocol.base.errors import NotSentError, OperatorError, UnavailableError
from protocol.base.interfaces import Chain, Hub
from protocol.base.retry import retry
from protocol.clients.wallet import Wallet

T = TypeVar("T")


class PrivateBackend:
    """It never opens a btcli wallet: the run knows us by the key that our invitation admitted."""

    def __init__(self, link: Link, wallet: Wallet, welcome: wire.Welcome) -> None:
        self._link = link
        self._wallet = wallet
        self._welcome = welcome
        self._chain = PrivateChain(link)
        self.guard: Guard = self._chain
        self.is_loopback = all(
            is_loopback(urlsplit(f"//{each}").hostname) for each in link.addresses
        )

    async def repo(self) -> str:
        return self._welcome.repo

    async def wallet(self, choice: WalletChoice, role: RoleName) -> Wallet:
        name, invited_as = self._welcome.name, self._welcome.role
        if role is invited_as or name == HOST_NAME:  # `node doctor` on the host needs no --role
            return self._wallet
        raise OperatorError(
            f"{name} was invited as a {invited_as}; use --role {invited_as}, or ask the host for "
            f"an invitation with --role {role}"
        )

    def hub(self, wallet: Wallet | None) -> Hub:
        return PrivateHub(self._link, self._welcome.name)

    def chain(
        self, network: str, netuid: int, wallet: Wallet | None
    ) -> AbstractAsyncContextManager[Chain]:
        return nullcontext(self._chain)


@asynccontextmanager
async def join(home: Home, invitation: Invitation, *, wait: bool) -> AsyncIterator[PrivateBackend]:
    """In the home that first used the invitation, this goes on as the same member."""
    membership = Membership.for_invitation(home, invitation)
    hotkey = membership.wallet.hotkey
    request = wire.Join(
        secret=invitation.secret,
        hotkey=hotkey.ss58_address,
        token=membership.token,
        signature=bytes(hotkey.sign(wire.join_statement(membership.fingerprint, membership.token))),
    )
    async with connect(membership, request, wait=wait) as backend:
        ours = Identity.find(home)
        is_ours = ours is not None and ours.fingerprint == membership.fingerprint
        make_default(home, HOST_NAME if is_ours else invitation.id)
        yield backend


@asynccontextmanager
async def connect(
    membership: Membership, request: wire.Join | None = None, *, wait: bool = False
) -> AsyncIterator[PrivateBackend]:
    """If the host ever says that we are no member, the block ends with its reason."""

    async def greet() -> wire.Welcome:
        if request:
            await link.ask(wire.JOIN, request)
        return await link.ask(wire.WELCOME, wire.Message())

    mark = Mark(membership.mark_file)
    link = Link(membership.addresses, membership.fingerprint, membership.token, mark)
    async with aclosing(link), _ended_by_refusal(link):
        try:
            welcome = await retry(
                "reach the host", lambda: _at_any_address(link, greet), 0.5, None if wait else 1
            )
        except NotSentError as error:
            raise OperatorError(
                f"{error}; check that `node host` is running, and that its port is open to you"
            ) from None
        yield PrivateBackend(link, membership.wallet, welcome)


async def _at_any_address(link: Link, attempt: Callable[[], Awaitable[T]]) -> T:
    failures: list[UnavailableError] = []
    for _ in range(len(link.addresses)):
        try:
            return await attempt()
        except NoMemberError as error:
            raise OperatorError(str(error)) from None
        except NotSentError as error:
            failures.append(error)
    if all(isinstance(each, WrongHostError) for each in failures):
        raise OperatorError(f"{failures[0]}, so we told it nothing; ask for a new invitation")
    raise NotSentError("; ".join(map(str, failures)))


@asynccontextmanager
async def _ended_by_refusal(link: Link) -> AsyncIterator[None]:
    """A node's loops would ask again for ever, as they do while the host is away."""
    refusals: list[NoMemberError] = []

    def interrupt(error: NoMemberError) -> None:
        if not refusals:
            alarm.reschedule(0)
        refusals.append(error)

    try:
        async with asyncio.timeout(None) as alarm:
            link.on_refusal = interrupt
            try:
                yield
            finally:
                link.on_refusal = refusals.append
    except (TimeoutError, UnavailableError, OperatorError):
        if not refusals:
            raise
        raise OperatorError(str(refusals[0])) from None
