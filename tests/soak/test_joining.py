"""docs/miner.md, followed on a rented machine: another network, behind a mapped port."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.rig.netns import Host, Network, lacking

pytestmark = [pytest.mark.soak, pytest.mark.skipif(bool(lacking()), reason=str(lacking()))]

OUTSIDE, INSIDE = 41000, 7575
PATIENCE_SECONDS = 240


@dataclass
class Machine:
    host: Host
    folder: Path
    variables: dict[str, str] = field(default_factory=dict)
    before: str = ":"
    """A shell command to run first. Mounts last only as long as the node's command."""

    def node(self, *arguments):
        return subprocess.run(**self._call(arguments), capture_output=True, text=True, timeout=180)

    @contextmanager
    def running(self, name, *arguments):
        log = self.folder / f"{name}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(**self._call(arguments), stdout=stream, stderr=stream)
        try:
            yield log
        finally:
            process.kill()
            process.wait()
            print(log.read_text())

    def doctor(self):
        done = self.node("doctor", "--json")
        assert done.stdout, done.stderr
        found = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
        assert done.returncode == any(each["level"] == "fail" for each in found.values())
        return found

    def _call(self, arguments):
        shell = ["sh", "-c", f'{self.before} && exec "$@"', "sh"]
        inherited = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
        return {
            "args": [*self.host.prefix, *shell, sys.executable, "-m", "node", *arguments],
            "cwd": self.folder,
            "env": inherited | {"HOME": str(self.folder), "OMP_NUM_THREADS": "1"} | self.variables,
        }


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1)


@pytest.fixture(scope="module")
def subnet(tmp_path_factory):
    with Network() as network, ExitStack() as stack:
        owner = Machine(network.host(), tmp_path_factory.mktemp("owner"))
        url = f"http://{owner.host.address}:7570"
        stack.enter_context(owner.running("devnet", "devnet", "--bind", url.split("//")[1]))
        validator = owner.running("validator", "run", "--role", "validator", "--devnet", url)
        log = stack.enter_context(validator)
        wait_for(lambda: "at round" in log.read_text())
        yield network, url


@pytest.fixture
def rented(subnet, tmp_path):
    network, url = subnet
    host = network.host_behind_nat(mapped={OUTSIDE: INSIDE})
    (tmp_path / ".env").write_text(f"SWARM_DEVNET={url}\nSWARM_DATA_CACHE_GB=0.1\n")
    vast = {"PUBLIC_IPADDR": host.outside_address, f"VAST_TCP_PORT_{INSIDE}": str(OUTSIDE)}
    return Machine(host, tmp_path, vast)


def test_a_miner_joins_through_a_mapped_port_and_succeeds(rented):
    assert {each["level"] for each in rented.doctor().values()} == {"ok"}
    with rented.running("miner", "run", "--role", "miner") as log:
        wait_for(lambda: "SUCCESS" in rented.node("status").stdout)
        assert f"reached us at {rented.host.outside_address} port {OUTSIDE}" in log.read_text()
        port = rented.doctor()["port"]
    assert port["level"] == "ok"
    assert "Only the running node" in port["text"]


def test_a_miner_behind_a_forwarded_port_learns_its_address(subnet, tmp_path):
    network, url = subnet
    machine = Machine(network.host_behind_nat(mapped={INSIDE: INSIDE}), tmp_path)
    with machine.running("miner", "run", "--role", "miner", "--devnet", url) as log:
        wait_for(lambda: " joins " in log.read_text())
    assert f"from /ip4/{machine.host.outside_address}/tcp/{INSIDE}" in log.read_text()


def setting(**variables):
    return lambda machine: machine.variables.update(variables)


def first(command):
    return lambda machine: setattr(machine, "before", command)


def firewall(hook, rule):
    chain = f"chain wall {{ type filter hook {hook} priority 0; {rule}; }}"
    return lambda machine: machine.host.namespace.set_table("wall", chain)


STRANGER = "0x" + "07" * 32
SQUAT = (
    f'{sys.executable} -c \'import os, socket, time; held = socket.create_server(("", {INSIDE})); '
    "os.fork() or time.sleep(600)' >/dev/null 2>&1"
)
BREAKAGES = {
    "port_wrong": (setting(VAST_TCP_PORT_7575="41001"), "port", "could not connect"),
    "port_unmapped": (setting(VAST_TCP_PORT_7575=""), "port", "maps no outside port"),
    "port_taken": (first(SQUAT), "port", "in use"),
    "port_firewalled": (firewall("input", f"tcp dport {INSIDE} drop"), "port", "firewall"),
    "port_no_way_out": (firewall("output", f"tcp dport {INSIDE} reject"), "port", "outgoing"),
    "port_stale_address": (setting(PUBLIC_IPADDR="10.77.0.250"), "port", "sees you as"),
    "hotkey_absent": (setting(SWARM_HOTKEY_FILE="absent"), "hotkey", "no hotkey at"),
    "hotkey_unregistered": (setting(SWARM_HOTKEY=STRANGER), "registration", "not registered"),
    "coldkey": (
        first("mkdir -p .bittensor/wallets/rich && touch .bittensor/wallets/rich/coldkey"),
        "coldkey",
        "remove it",
    ),
    "gpu_absent": (setting(SWARM_DEVICE="cuda:63"), "gpu", "nvidia-smi"),
    "disk_small": (
        first("mkdir .swarm-node && mount -t tmpfs -o size=4m small .swarm-node"),
        "disk",
        "larger disk",
    ),
    "run_misspelt": (setting(SWARM_REPO="devnet/dmeo"), "run", "check --repo"),
    "hub_read_only": (
        setting(SWARM_HOTKEY=STRANGER, SWARM_OWN_REPO="somebody/else"),
        "hub",
        "HF_TOKEN",
    ),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_the_doctor_names_what_is_broken(rented, name):
    breakage, check, words = BREAKAGES[name]
    breakage(rented)
    found = rented.doctor()
    print(found[check]["text"])
    complaints = {key for key, each in found.items() if each["level"] in ("warn", "fail")}
    assert complaints - {"registration"} == {check} - {"registration"}
    assert check in complaints
    assert words in found[check]["text"]
