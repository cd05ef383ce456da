"""The local Hub on a free loopback port."""

from contextlib import asynccontextmanager

from aiohttp import web

from node.devnet.hub.server import HubServer


@asynccontextmanager
async def serve_hub(folder, prepare=lambda app: None, organizations=None):
    """Yields the server and its URL."""
    server = HubServer(folder, organizations)
    prepare(server.app)
    runner = web.AppRunner(server.app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield server, f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
