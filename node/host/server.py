"""The host's routes. One middleware stands before all of them, and asks who the caller is."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from node.host import wire
from node.host.chain import HostChain
from node.host.files import HostFiles
from node.host.identity import Identity
from node.host.members import Member, Members, NoMemberError
from node.host.timeline import Timeline
from node.host.wire import A, Call, Q
from node.stores.repos import HubError
from protocol.base.errors import (
    ConflictError,
    NotFoundError,
    OperatorError,
    QuotaError,
    RefusedError,
    UnavailableError,
    disk_trouble,
)
from protocol.base.schema import first_problem
from protocol.base.signing import signature_is_valid
from protocol.run import Run

log = logging.getLogger(__name__)

SILENCE_SECONDS = 30.0
"""How long a request's body may make no progress."""

_MEMBER = web.RequestKey("member", Member)
_STATUSES = (
    (NoMemberError, wire.NO_MEMBER),
    (QuotaError, wire.OVER_QUOTA),
    (RefusedError, wire.REFUSED),
    (NotFoundError, wire.NOT_FOUND),
    (ConflictError, wire.CONFLICT),
    (UnavailableError, wire.UNAVAILABLE),
)


class HostServer:
    def __init__(
        self,
        identity: Identity,
        members: Members,
        chain: HostChain,
        files: HostFiles,
        timeline: Timeline,
    ) -> None:
        self.identity, self.members, self.chain, self.files = identity, members, chain, files
        self.timeline = timeline
        self.on_member: Callable[[object], None] = lambda address: None
        """Is told the address of each connection that shows a member's token."""
        self.app = web.Application(
            middlewares=[self._guard], client_max_size=wire.MAX_MESSAGE_BYTES
        )
        self.app.router.add_post(wire.JOIN.path, self._join)
        self.app.router.add_get(wire.FILE, self._give_file)
        self.app.router.add_put(wire.FILE, self._take_file)
        self._serve(wire.WELCOME, self._welcome)
        self._serve(wire.RULES, chain.subnet_rules)
        self._serve(wire.HEAD, chain.head)
        self._serve(wire.BLOCK_HASH, chain.block_hash)
        self._serve(wire.NEURONS, chain.neurons)
        self._serve(wire.COMMITMENTS, chain.commitments)
        self._serve(wire.COMMIT, chain.commit)
        self._serve(wire.SET_WEIGHTS, chain.set_weights)
        self._serve(wire.CREATE, files.create)
        self._serve(wire.RESOLVE, files.resolve)
        self._serve(wire.FILES, files.files)
        self._serve(wire.LACKING, files.lacking)
        self._serve(wire.CHANGE, files.change)
        self._serve(wire.TAG, files.tag)
        self._serve(wire.PRUNE, files.prune)

    def follow(self, run: Run) -> None:
        """Only the present round's coordinators may write to the run's repo, as it is amended."""
        self.files.coordinators = lambda: run.spec_for(run.round_at(self.chain.block)).coordinators

    def _serve(self, call: Call[Q, A], answer: Callable[[Member, Q], Awaitable[A]]) -> None:
        async def handle(request: web.Request) -> web.Response:
            found = await answer(request[_MEMBER], await _read(request, call.question))
            return web.Response(body=call.answer.dump_json(found), content_type="application/json")

        self.app.router.add_post(call.path, handle)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self.timeline.check(request.headers.get(wire.MARK, ""))
            if (request.method, request.path) != ("POST", wire.JOIN.path):
                token = request.headers.get("Authorization", "").removeprefix("Bearer ")
                request[_MEMBER] = self.members.identify(token)
                self.on_member(request.get_extra_info("peername"))
            response = await handler(request)
            if mark := self.timeline.mark():
                response.headers[wire.MARK] = mark
            return response
        except UnavailableError as error:
            return _refusal(next(s for kind, s in _STATUSES if isinstance(error, kind)), error)
        except HubError as error:
            return _refusal(wire.NOT_FOUND if error.status == 404 else wire.REFUSED, error)
        except ValidationError as error:
            return _refusal(wire.REFUSED, f"the request is malformed ({first_problem(error)})")
        except web.HTTPException as error:
            return _refusal(wire.REFUSED, f"{error.reason}; is your swarm-node as new as the host?")
        except (ConnectionError, TimeoutError, web.RequestPayloadError):
            return _refusal(wire.UNAVAILABLE, "the request was cut short")
        except (OSError, OperatorError) as error:
            log.error("%s", disk_trouble(error) if isinstance(error, OSError) else error)
            return _refusal(wire.UNAVAILABLE, "it cannot use its disk")

    async def _join(self, request: web.Request) -> web.Response:
        try:
            join = await _read(request.clone(client_max_size=wire.MAX_JOIN_BYTES), wire.Join)
        except (ValidationError, web.HTTPRequestEntityTooLarge):
            raise NoMemberError("this run is private, and that is no invitation") from None
        statement = wire.join_statement(self.identity.fingerprint, join.token)
        if not signature_is_valid(join.hotkey, statement, join.signature):
            raise NoMemberError("the signature is not that key's")
        await asyncio.to_thread(self.members.admit, join.secret, join.hotkey, join.token)
        return web.json_response(None)

    async def _welcome(self, member: Member, _: wire.Message) -> wire.Welcome:
        if self.identity.repo is None:
            raise UnavailableError("it is still preparing the run")
        await self.chain.wait_for_seat(member)
        return wire.Welcome(name=member.name, role=member.role, repo=self.identity.repo)

    async def _give_file(self, request: web.Request) -> web.StreamResponse:
        at = wire.FileAt.model_validate(dict(request.query))
        return web.FileResponse(await self.files.locate(at))

    async def _take_file(self, request: web.Request) -> web.Response:
        upload = wire.Upload.model_validate(dict(request.query))
        await self.files.take(request[_MEMBER], upload, _pieces(request))
        return web.json_response(None)


async def _read(request: web.Request, kind: type[Q]) -> Q:
    async with asyncio.timeout(SILENCE_SECONDS):
        return kind.model_validate_json(await request.read())


async def _pieces(request: web.Request) -> AsyncIterator[bytes]:
    while piece := await asyncio.wait_for(request.content.readany(), SILENCE_SECONDS):
        yield piece


def _refusal(status: int, reason: object) -> web.Response:
    response = web.json_response({"error": str(reason)}, status=status)
    if status == wire.NO_MEMBER:
        response.force_close()
    return response
