"""Hosts in network namespaces, with the faults of real links.

    with Network() as network:
        a, b = network.host(), network.host_behind_nat(mapped={41000: 4001})
        a.shape(megabits=20)
        subprocess.run([*a.prefix, "ping", "-c1", b.outside_address])

The hosts share a bridge in a namespace of its own; the machine's links and firewall are never
touched. Needs root, and Debian's iproute2, nftables, vde-switch and vde-wirefilter.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

_PROGRAMS = ("ip", "tc", "nft", "vde_switch", "wirefilter")


def lacking(programs: Iterable[str] = _PROGRAMS) -> str | None:
    """Why this machine cannot make a `Network`, if it cannot."""
    if missing := [program for program in programs if not shutil.which(program)]:
        return f"needs {', '.join(missing)}"
    trial = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True)
    return "needs the right to make network namespaces" if trial.returncode else None


@dataclass(frozen=True)
class Namespace:
    name: str

    @property
    def prefix(self) -> list[str]:
        """Put before a command to run it here. The command keeps the process id."""
        return ["ip", "netns", "exec", self.name]

    def run(self, *commands: str) -> None:
        for command in commands:
            _run([*self.prefix, *command.split()])

    def set_table(self, table: str, chains: str = "") -> None:
        """Replace one nftables table, atomically."""
        script = f"table ip {table}\ndelete table ip {table}\ntable ip {table} {{\n{chains}\n}}\n"
        _run([*self.prefix, "nft", "-f", "-"], script)


@dataclass(frozen=True)
class Host:
    namespace: Namespace
    address: str
    outside_address: str
    """What other hosts see: the router's address, for a host behind NAT."""
    edge: Namespace
    """Holds the link to the bridge: the host itself, or its router."""
    port: str
    """The bridge's end of that link."""
    switch: Namespace

    @property
    def prefix(self) -> list[str]:
        return self.namespace.prefix

    def shape(self, megabits: float, up_megabits: float | None = None) -> None:
        """Limit the link both ways, to the same rate unless the upward one is given."""
        directions = (
            (self.switch, self.port, megabits),
            (self.edge, "eth0", up_megabits or megabits),
        )
        for namespace, device, rate in directions:
            burst = max(int(rate * 1e6 / 8 / 100), 16_384)
            bucket = f"tbf rate {rate}mbit burst {burst} latency 100ms"
            namespace.run(f"tc qdisc replace dev {device} root {bucket}")

    def lose(self, percent: int) -> None:
        """Drop that share of the packets that reach this host's link; 0 stops it."""
        rule = f"iifname eth0 numgen random mod 100 <= {percent - 1} drop;" if percent else ""
        self.edge.set_table("loss", _prerouting(rule))


class Network:
    """Leaving the block kills whatever still runs in its namespaces, and removes them."""

    def __init__(self) -> None:
        self._stem = f"swarm-{uuid.uuid4().hex[:8]}"
        self._cleanup = ExitStack()
        self._hosts: list[Host] = []

    def __enter__(self) -> "Network":
        try:
            self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
            self.switch = self._namespace("switch")
            self.switch.run("ip link add bridge0 up type bridge")
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def host(self) -> Host:
        edge, address, port = self._attach("host")
        self._hosts.append(Host(edge, address, address, edge, port, self.switch))
        return self._hosts[-1]

    def host_behind_nat(self, mapped: dict[int, int] | None = None) -> Host:
        """`mapped` gives the inside TCP port for each outside one. Nothing else comes in."""
        router, outside, port = self._attach("router")
        inside, subnet = self._namespace(f"inside{len(self._hosts)}"), f"192.168.{len(self._hosts)}"
        router.run(
            f"ip link add lan up type veth peer name eth0 netns {inside.name}",
            f"ip address add {subnet}.1/24 dev lan",
        )
        _run([*router.prefix, "tee", "/proc/sys/net/ipv4/ip_forward"], "1")
        inside.run(
            f"ip address add {subnet}.2/24 dev eth0",
            "ip link set eth0 up",
            f"ip route add default via {subnet}.1",
        )
        forwards = "".join(
            f"iifname eth0 tcp dport {outer} dnat to {subnet}.2:{inner};"
            for outer, inner in (mapped or {}).items()
        )
        router.set_table(
            "nat",
            f"chain inward {{ type nat hook prerouting priority -100; {forwards} }}\n"
            "chain outward { type nat hook postrouting priority 100; oifname eth0 masquerade; }",
        )
        self._hosts.append(Host(inside, f"{subnet}.2", outside, router, port, self.switch))
        return self._hosts[-1]

    def partition(self, some: list[Host], others: list[Host]) -> None:
        """Silently drop all between the two groups. Hosts in neither still reach both."""
        self.heal()
        for near, far in ((some, others), (others, some)):
            sources = ", ".join(host.outside_address for host in far)
            for host in near:
                host.edge.set_table("partition", _prerouting(f"ip saddr {{ {sources} }} drop;"))

    def heal(self) -> None:
        for host in self._hosts:
            host.edge.set_table("partition")

    def delay(self, host: Host, milliseconds: int) -> None:
        """Delay the host's link by that much each way. Once a host; it lasts.

        Not every kernel has netem, so the packets take a detour through a process.
        """
        near, far, detour = (f"{host.port}{suffix}" for suffix in ("near", "far", "via"))
        hub = self._folder / host.port
        self.switch.run(
            f"ip tuntap add {near} mode tap",
            f"ip tuntap add {far} mode tap",
            f"ip link add {detour} up type bridge",
            f"ip link set {host.port} master {detour}",
            f"ip link set {near} up master {detour}",
            f"ip link set {far} up master bridge0",
        )
        self._keep_running(f"vde_switch --hub --tap {near} --sock {hub}")
        _wait_until((hub / "ctl").exists)
        self._keep_running(f"wirefilter -v {hub}:tap://{far} -d {milliseconds}")
        for tap in (near, far):
            show = [*self.switch.prefix, "bridge", "link", "show", "dev", tap]
            _wait_until(lambda show=show: "forwarding" in _run(show))

    def _attach(self, kind: str) -> tuple[Namespace, str, str]:
        number = len(self._hosts) + 1
        edge, address, port = self._namespace(f"{kind}{number}"), f"10.77.0.{number}", f"p{number}"
        self.switch.run(
            f"ip link add {port} type veth peer name eth0 netns {edge.name}",
            f"ip link set {port} up master bridge0",
        )
        edge.run(f"ip address add {address}/24 dev eth0", "ip link set eth0 up")
        return edge, address, port

    def _namespace(self, name: str) -> Namespace:
        namespace = Namespace(f"{self._stem}-{name}")
        _run(["ip", "netns", "add", namespace.name])
        self._cleanup.callback(_remove, namespace)
        namespace.run("ip link set lo up")
        return namespace

    def _keep_running(self, command: str) -> None:
        # Both vde programs end when their input does, so they cannot outlive this process.
        process = subprocess.Popen(
            [*self.switch.prefix, *command.split()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)


def _prerouting(rule: str) -> str:
    # On arrival, not departure: a sender's kernel would see its own drop and simply send again.
    return f"chain arriving {{ type filter hook prerouting priority -300; {rule} }}"


def _remove(namespace: Namespace) -> None:
    for pid in _run(["ip", "netns", "pids", namespace.name]).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _run(["ip", "netns", "delete", namespace.name])


def _wait_until(condition) -> None:
    deadline = time.monotonic() + 20
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the delaying link did not come up")
        time.sleep(0.02)


def _run(command: list[str], stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout
