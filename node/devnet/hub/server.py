"""The devnet's Hub: as much of Hugging Face's HTTP API as the real client needs for model repos."""

import logging
from collections.abc import Mapping
from pathlib import Path

from aiohttp import web
from pydantic import ValidationError

from node.devnet.hub.faults import Faults, Respond
from node.devnet.hub.reads import Reads
from node.devnet.hub.writes import Writes
from node.stores.repos import HubError, HubStore

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 32 << 20
"""Of anything but a large file, which is streamed."""

_REPO = "/{owner}/{name}"
_API = f"/api/models{_REPO}"


class HubServer:
    """Serve `app` at the root. Routes that others add to it are free of `faults`."""

    def __init__(self, folder: Path, organizations: Mapping[str, str] | None = None) -> None:
        self.faults = Faults()
        self.app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        self.store = HubStore(folder, organizations or {}, durable=True)
        reads, writes = Reads(self.store, self.faults), Writes(self.store)
        routes: list[tuple[str, str, Respond]] = [
            ("GET", _API, reads.info),
            ("GET", _API + "/revision/{revision}", reads.info),
            ("GET", _API + "/refs", reads.refs),
            ("GET", _API + "/commits/{revision}", reads.commits),
            ("GET", _API + "/tree/{revision}", reads.tree),
            ("GET", _API + "/tree/{revision}/{path:.+}", reads.tree),
            ("POST", _API + "/paths-info/{revision}", reads.paths_info),
            ("GET", _REPO + "/resolve/{revision}/{path:.+}", reads.file),
            ("HEAD", _REPO + "/resolve/{revision}/{path:.+}", reads.file),
            ("GET", "/api/whoami-v2", writes.whoami),
            ("POST", "/api/validate-yaml", writes.validate_card),
            ("POST", "/api/repos/create", writes.create),
            ("POST", _API + "/preupload/{revision}", writes.preupload),
            ("POST", _REPO + ".git/info/lfs/objects/batch", writes.lfs_batch),
            ("PUT", "/lfs" + _REPO + "/{sha256}/{size}", writes.lfs_put),
            ("POST", _API + "/commit/{revision}", writes.commit),
            ("POST", _API + "/tag/{revision}", writes.tag),
            ("DELETE", _API + "/tag/{revision}", writes.untag),
            ("POST", _API + "/super-squash/{revision}", writes.squash),
        ]
        for method, path, respond in routes:
            self.app.router.add_route(method, path, self._guarded(respond))
        self.app.on_shutdown.append(self._release_hung_requests)

    def grant(self, repo: str, user: str) -> None:
        """Let a user write to an organization's repo, which need not exist yet."""
        self.store.reserve(repo).grant(user)

    def _guarded(self, respond: Respond) -> Respond:
        async def guarded(request: web.Request) -> web.StreamResponse:
            try:
                return await self.faults.apply(request, respond)
            except HubError as error:
                return _refusal(error)
            except ValidationError:
                return _refusal(HubError(400, "Malformed request, or one over a limit"))
            except ConnectionError:
                return _refusal(HubError(400, "The request was cut short"))
            except OSError as error:
                log.warning("The local Hub cannot use its disk: %s", error)
                return _refusal(HubError(507, "The Hub cannot use its disk"))

        return guarded

    async def _release_hung_requests(self, _: web.Application) -> None:
        self.faults.clear()


def _refusal(error: HubError) -> web.Response:
    headers = {"X-Error-Code": error.code, "X-Error-Message": str(error)}
    return web.json_response({"error": str(error)}, status=error.status, headers=headers)
