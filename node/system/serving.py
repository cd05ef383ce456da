"""Listening for HTTP, and checking that a port is free."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from node.system.settings import Target, is_loopback
from protocol.base.errors import OperatorError
from protocol.base.sockets import Listener


def bind(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        made = socket.create_server((host, port), family=family, backlog=1024)
        return Listener(fileno=made.detach())
    except (OSError, OverflowError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise OperatorError(
            f"cannot listen on {host} port {port}: {cause}; stop what uses it, or choose another "
            f"with {flag}"
        ) from None


def is_free(host: str, port: int) -> bool:
    try:
        bind(host, port, "").close()
    except OperatorError:
        return False
    return True


def check_dashboard_is_local(target: Target, http_host: str) -> None:
    if target.is_private and not is_loopback(http_host):
        raise OperatorError(
            "a private run's dashboard is for its members, and has no login; drop --http-host, and "
            "reach it through `ssh -L`, or run `node dashboard` on a member's machine"
        )


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[int]:
    """Yields the port."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024, ssl_context=tls).start()
        yield listener.getsockname()[1]
    finally:
        await runner.cleanup()
