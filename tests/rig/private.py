"""A private run of real processes, each with a home of its own, driven by the command line."""

import itertools
import json
import re
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from node.monitor.running import ask_status, listings
from node.system.home import Home
from tests.protocol.clients.p2p.peers import free_port
from tests.rig.forks import ROOT, Forks, environment, inside


class PrivateRun:
    def __init__(self, folder):
        self.folder, self.forks = folder, Forks()
        self.processes, self.namespaces, self._scripts = {}, {}, []
        self.hooks = {}
        """By name: the arguments of `hooks.install` that differ from the usual."""
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for script in self._scripts:
            script.kill()
            script.wait()
        self.forks.close()

    def start(self, name, *arguments, module="node"):
        """`node ARGUMENTS` in that machine's home, and in its namespace if it has one."""
        self.processes[name] = self._fork(name, arguments, self.folder / f"{name}.log", module)
        return self.processes[name]

    def host(self, name, *arguments):
        """On a port of loopback that no other run has."""
        return self.start(name, "host", "--bind", f"127.0.0.1:{free_port()}", *arguments)

    def command(self, name, *arguments, code=0):
        """The same, to its end. Returns what it printed."""
        log = self.folder / f"command-{next(self._numbers)}.log"
        process = self._fork(name, arguments, log)
        self.wait(lambda: process.exit_code is not None, f"node {arguments[0]}")
        assert process.exit_code == code, log.read_text()
        assert "Traceback" not in log.read_text()
        return log.read_text().strip()

    def json(self, name, *arguments):
        return json.loads(self.command(name, *arguments, "--json").splitlines()[-1])

    def script(self, name, invitation, *arguments):
        """A user's Python program, in a new interpreter."""
        variables = {"SWARM_JOIN": invitation, "SWARM_HOME": str(self.folder / name)}
        with (self.folder / f"{name}.log").open("a") as log:
            script = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment() | variables | {"PYTHONPATH": str(ROOT)},
                stdout=log,
                stderr=log,
            )
        self._scripts.append(script)
        return script

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def status(self, name):
        with inside(self.namespaces.get(name)):
            found = map(ask_status, listings(Home(self.folder / name).running))
            return next(filter(None, found), {})

    def get(self, name, route):
        """The JSON of a route of that node's own dashboard."""
        url = urlsplit(self.status(name)["url"])
        with inside(self.namespaces.get(name)), closing(HTTPConnection(url.netloc)) as page:
            page.request("GET", route)
            return json.load(page.getresponse())

    def sealed(self, name):
        """How many rounds that node has applied, which is what `--rounds` counts."""
        return len(set(re.findall(r"round (\d+) applied", self.log(name))))

    def succeeded(self, name, after=0):
        """The last round later than `after` in which that node has read that it did."""
        verdicts = self.status(name).get("verdicts", [])
        good = (v["round"] for v in verdicts if v["status"] == "SUCCESS" and v["round"] > after)
        return max(good, default=None)

    def wait(self, condition, what, seconds=120):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            if time.monotonic() > deadline:
                tails = (f"{p.name}:\n{p.read_text()[-3000:]}" for p in self.folder.glob("*.log"))
                raise TimeoutError(f"gave up on {what}\n" + "\n".join(tails))
            time.sleep(0.1)
        return found

    def _fork(self, name, arguments, log, module="node"):
        return self.forks.start(
            module,
            [*arguments, "--home", self.folder / name],
            log,
            namespace=self.namespaces.get(name),
            orders=str(self.folder / f"{name}.order"),
            **{"step_seconds": 0.3} | self.hooks.get(name, {}),
        )
