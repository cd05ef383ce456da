"""`node dashboard`."""

from typing import Annotated

import typer

from node.cli import options
from node.system.settings import DEFAULT_HOME, Target


def command(
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    http_host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="By default any.")] = 0,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Serve the dashboard of any run, from its Hub repo. Needs no wallet."""
    import asyncio

    from node.monitor.dashboard import Dashboard, local_url
    from node.monitor.feed import Feed
    from node.monitor.observer import open_observer
    from node.system.home import Home
    from node.system.logs import set_up_logging
    from node.system.serving import bind, serving
    from node.system.signals import Stopped, run_until_stopped

    async def serve() -> None:
        listener, dashboard = bind(http_host, http_port, "--http-port"), Dashboard()
        async with open_observer(Home.open(home), Target(repo, network, netuid, devnet)) as seen:
            dashboard.feed = feed = Feed(seen, reads_chain=True)
            async with serving(dashboard.app(), listener) as port:
                print(f"Dashboard of {seen.run.repo}: {local_url(http_host, port)}", flush=True)
                try:
                    await asyncio.Event().wait()
                finally:
                    await feed.close()

    set_up_logging()
    try:
        run_until_stopped(serve())
    except Stopped:
        return  # being told to stop is how a server ends well
