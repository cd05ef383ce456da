"""Starting the real program without paying for its imports each time.

A server imports the product once, and forks. Each child leads a session of its own, installs
`hooks`, and runs a module as `python -m` would. Children die with the server, and the server with
the test.
"""

import ctypes
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_PRELOADED = (
    "node.cli.main",
    "node.backends",
    "node.app.runtime",
    "node.devnet.owner",
    "node.host.hosting",
    "transformers.models.llama.modeling_llama",
    "tests.rig.hooks",
)
_PR_SET_PDEATHSIG = 1
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def environment() -> dict[str, str]:
    """A developer's own settings must not send a test's nodes to a real network."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("SWARM_", "BT_", "HF_"))}
    ours = dict.fromkeys(("SWARM_CONFIG", "SWARM_PROVIDER", "SWARM_PROGRESS"), "none")
    return kept | ours | {"OMP_NUM_THREADS": "1"}


def run_program(*arguments) -> subprocess.CompletedProcess:
    """`node ARGUMENTS` in a new interpreter, to its end."""
    command = [sys.executable, "-m", "node", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=120
    )


@contextmanager
def inside(namespace: str | None):
    """Sockets that this thread opens meanwhile belong to that network namespace."""
    if namespace is None:
        yield
        return
    with Path("/proc/thread-self/ns/net").open() as ours:
        _enter_named(namespace)
        try:
            yield
        finally:
            _enter(ours)


class Process:
    def __init__(self, forks: "Forks", pid: int) -> None:
        self.pid = pid
        self._forks = forks
        self._code = None

    @property
    def exit_code(self) -> int | None:
        if self._code is None:
            self._code = self._forks.ask(reap=self.pid)
        return self._code

    @property
    def is_frozen(self) -> bool:
        return self.exit_code is None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def family(self) -> list[psutil.Process]:
        """What is left of it and of all that it started, such as p2pd."""
        found = []
        for each in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(each.pid) == self.pid and each.status() != psutil.STATUS_ZOMBIE:
                    found.append(each)
        return found

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def signal_family(self, number: int) -> None:
        for each in self.family():
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)


class Forks:
    def __init__(self) -> None:
        self.started: list[Process] = []
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.rig.forks"],
            cwd=ROOT,
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, module, arguments, log, *, namespace=None, **hooks) -> Process:
        argv = [module, *map(str, arguments)]
        pid = self.ask(argv=argv, log=str(log), namespace=namespace, hooks=hooks)
        self.started.append(Process(self, pid))
        return self.started[-1]

    def ask(self, **request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def close(self) -> None:
        for process in self.started:
            process.signal_family(signal.SIGKILL)
        self._server.communicate()


def _serve() -> None:
    for module in _PRELOADED:
        importlib.import_module(module)
    for line in sys.stdin:
        request = json.loads(line)
        if "reap" in request:
            pid, status = os.waitpid(request["reap"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if pid else None
        elif not (reply := os.fork()):
            try:
                _become(**request)
            finally:  # the program ends its process itself, so only an error leads here
                traceback.print_exc()
                os._exit(70)
        print(json.dumps(reply), flush=True)
    os._exit(0)


def _become(argv, log, namespace, hooks) -> None:
    os.setsid()
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with Path(os.devnull).open() as nothing, Path(log).open("a") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    if namespace:
        _enter_named(namespace)
    sys.modules["tests.rig.hooks"].install(**hooks)
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__")


def _enter_named(namespace: str) -> None:
    with Path("/run/netns", namespace).open() as file:
        _enter(file)


def _enter(file) -> None:
    if _libc.setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")


if __name__ == "__main__":
    _serve()
