import subprocess
import sys

STARVED = """
import asyncio, logging, resource, socket
from aiohttp import web
from node.system.logs import set_up_logging
from node.system.serving import bind, serving
from node.system.signals import run_until_stopped

async def main():
    failures, limits = [], resource.getrlimit(resource.RLIMIT_NOFILE)
    logging.getLogger("node.system.signals").addFilter(lambda line: failures.append(line) or True)
    async with serving(web.Application(), bind("127.0.0.1", 0, "")) as port:
        waiting = socket.create_connection(("127.0.0.1", port))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        while not failures:
            await asyncio.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        reader, writer = await asyncio.open_connection(sock=waiting)
        writer.write(b"GET / HTTP/1.0\\r\\n\\r\\n")
        print(len(failures), (await reader.readline()).split()[1].decode())

set_up_logging()
run_until_stopped(main())
"""


def test_with_no_descriptor_left_a_server_says_so_in_a_line_and_serves_again_later():
    done = subprocess.run(
        [sys.executable, "-c", STARVED], capture_output=True, text=True, timeout=60
    )
    assert done.stdout.split() == ["1", "404"]
    (line,) = done.stderr.splitlines()
    assert "cannot take connections: this machine is at a limit" in line
