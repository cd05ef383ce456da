import subprocess
import sys

import pytest

from tests.rig.netns import Network, lacking

pytestmark = pytest.mark.soak

SERVER = """
import socket, threading
def echo():
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("", 4001))
    while True:
        udp.sendto(*udp.recvfrom(100))
threading.Thread(target=echo, daemon=True).start()
server = socket.create_server(("", 4001))
print(flush=True)
while True:
    connection, (caller, _) = server.accept()
    with connection, connection.makefile("rb") as lines:
        up, down = map(int, lines.readline().split())
        lines.read(up)
        connection.sendall(caller.encode() + b" " * down)
"""
EXCHANGE = """
import socket, sys, time
host, port, up, down = sys.argv[1], *map(int, sys.argv[2:])
start = time.monotonic()
with socket.create_connection((host, port), timeout=3) as connection:
    connection.settimeout(30)
    connection.sendall(b"%d %d\\n" % (up, down) + bytes(up))
    print(connection.makefile().read().strip(), time.monotonic() - start)
"""
COUNT_ECHOES = """
import contextlib, socket, sys
udp, echoes = socket.socket(type=socket.SOCK_DGRAM), 0
udp.settimeout(1)
for _ in range(100):
    udp.sendto(b"", (sys.argv[1], 4001))
with contextlib.suppress(TimeoutError):
    while udp.recvfrom(100):
        echoes += 1
print(echoes)
"""


def python(host, script, *arguments):
    return [*host.prefix, sys.executable, "-c", script, *map(str, arguments)]


def exchange(host, address, port=4001, up=0, down=0):
    """The address that the server saw and the seconds taken, or None if it was not reached."""
    command = python(host, EXCHANGE, address, port, up, down)
    words = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return (words[0], float(words[1])) if words else None


def echoes(host, address):
    return int(subprocess.check_output(python(host, COUNT_ECHOES, address)))


def test_each_fault_takes_effect_and_nothing_is_left():
    if reason := lacking():
        pytest.skip(reason)
    with Network() as network:
        a, b, c = network.host(), network.host(), network.host()
        hidden = network.host_behind_nat(mapped={41000: 4001})
        servers = [subprocess.Popen(python(h, SERVER), stdout=subprocess.PIPE) for h in (b, hidden)]
        assert all(server.stdout.readline() for server in servers)

        assert exchange(hidden, b.address)[0] == hidden.outside_address
        assert exchange(a, hidden.outside_address, 41000)[0] == a.address
        assert not exchange(a, hidden.outside_address)
        assert not exchange(a, hidden.address)

        network.partition([a, hidden], [b])
        assert [bool(exchange(host, b.address)) for host in (a, hidden, c)] == [False, False, True]
        network.heal()
        assert exchange(a, b.address)

        b.lose(50)
        assert 15 < echoes(a, b.address) < 85
        b.lose(0)
        assert echoes(a, b.address) == 100

        # Only lower bounds, which a slow machine cannot break: two round trips, and 8 megabits.
        network.delay(c, 100)
        assert exchange(c, b.address)[1] > 0.39
        a.shape(megabits=8)
        assert exchange(a, b.address, up=1_000_000)[1] > 0.9
        assert exchange(a, b.address, down=1_000_000)[1] > 0.9

    for server in servers:
        server.communicate(timeout=10)
    left = subprocess.check_output(["ip", "netns", "list"], text=True)
    assert network.switch.name.removesuffix("switch") not in left
