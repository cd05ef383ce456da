"""A devnet and real nodes, each in its own process.

with Swarm(folder, Plan()) as swarm:
    swarm.start_devnet()
    swarm.start(swarm.add("v", "validator"), swarm.add("a"), swarm.add("b"))
    play(swarm, Fault("a", "announced", SIGKILL))
"""

import inspect
import json
import time
from contextlib import suppress
from pathlib import Path

from node.system.home import Home
from protocol.base.signing import digest_of
from protocol.messages import Anchor, Seal, Signed
from protocol.run import Round, Run
from protocol.state.archive import open_seal
from protocol.state.chain_view import REFRESH_BLOCKS
from tests.rig.forks import Forks
from tests.rig.nodes import Node
from tests.rig.outside import Outside
from tests.rig.runs import Plan

PATIENCE_SECONDS = 90
LEAD_BLOCKS = 4
"""A miner needs to be well for this long before a boundary, to have something to contribute."""


class Swarm:
    outside: Outside

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan, self.home = folder, plan, folder / "home"
        self.nodes: dict[str, Node] = {}
        self.seals: dict[int, Signed[Seal]] = {}
        """Every ancestor of every head that was checked, by round."""
        self.checked = 0
        self.devnet = Node("devnet", "devnet", self.home, [], folder / "devnet.log")
        self.forks = Forks()

    def __enter__(self) -> "Swarm":
        return self

    def __exit__(self, *_) -> None:
        self.forks.close()

    def __getitem__(self, name: str) -> Node:
        return self.nodes[name]

    @property
    def run(self) -> Run:
        return self.outside.run

    def having(self, role: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.role == role]

    def state_of(self, node: Node) -> Path:
        return Home(node.home).state(node.hotkey, self.run.id)

    def start_devnet(self, *options, namespace=None) -> None:
        text, spec = self.folder / "text.txt", self.folder / "run.json"
        text.write_text(inspect.getsource(inspect))
        spec.write_text(json.dumps(self.plan.spec(text)))
        self.devnet.namespace = namespace
        self.devnet.arguments = ["devnet", "--home", self.home, "--run", spec, *options]
        self.devnet.arguments += ["--block-seconds", self.plan.block_seconds]
        self.devnet.process = self.fork(self.devnet)
        self.find_devnet()

    def find_devnet(self) -> None:
        self.wait(Home(self.home).devnet_file.exists, "the devnet")
        self.outside = Outside(self.home)

    def add(self, name, role="miner", *options, home=None, namespace=None) -> Node:
        """With a home of its own, a node is given the devnet's URL, as on another machine."""
        arguments = ["run", "--role", role, "--wallet-hotkey", name, "--home", home or self.home]
        arguments += [*options, *(["--devnet", self.outside.url] if home else [])]
        log = self.folder / f"{name}.log"
        self.nodes[name] = Node(name, role, home or self.home, arguments, log, namespace)
        self.nodes[name].disturb(0)
        return self.nodes[name]

    def start(self, *nodes: Node) -> None:
        for node in nodes:
            node.process, node.may_end = self.fork(node), False
            if node.role == "validator" and node.hotkey is None:
                # The first that asks gets the first coordinator's hotkey.
                self.wait(node.status, f"{node.name}'s hotkey")

    def fork(self, node: Node, module="node", arguments=None):
        return self.forks.start(
            module,
            arguments or node.arguments,
            node.log_file,
            namespace=node.namespace,
            orders=str(node.orders),
            step_seconds=self.plan.step_seconds,
        )

    def tell_devnet(self, **order) -> None:
        self.devnet.order(**order)
        self.wait(lambda: not self.devnet.orders.exists(), f"the devnet to obey {order}")

    def wait(self, condition, what: str, seconds: float = PATIENCE_SECONDS):
        """Returns the condition's first true value. A node that ends unbidden fails the test."""
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            for node in (self.devnet, *self.nodes.values()):
                if node.process and not node.may_end and node.process.exit_code is not None:
                    raise AssertionError(f"{node.name} has ended:\n{node.log[-4000:]}")
            if time.monotonic() > deadline:
                raise AssertionError(f"waited in vain for {what}\n{self.last_words()}")
            time.sleep(self.plan.block_seconds / 2)
        return found

    def last_words(self, lines: int = 12) -> str:
        logs = sorted(self.folder.glob("*.log"))
        tails = (log.read_text(errors="replace").splitlines()[-lines:] for log in logs)
        return "\n".join(
            "\n".join([f"--- {log}", *tail]) for log, tail in zip(logs, tails, strict=True)
        )

    def reach(self, block: int) -> None:
        seconds = PATIENCE_SECONDS + (block - self.outside.block) * self.plan.block_seconds
        self.wait(lambda: self.outside.block >= block, f"block {block}", seconds)

    def recover(self) -> None:
        """Wait until every node holds the head's state, and is between two rounds."""
        for node in self.nodes.values():
            self.wait(lambda node=node: self._is_well(node), f"{node.name} to reach the head")
            if node.is_recovering:
                is_new = node.disturbances[-1][0] == 0  # others have yet to read of it
                node.disturbances[-1][1] = self.outside.block + REFRESH_BLOCKS * is_new

    def next_round(self, prepare=lambda round: None) -> Round:
        """The first round that every node begins in good health. `prepare` comes before it."""
        self.recover()
        ends = [end for node in self.nodes.values() for _, end in node.disturbances]
        ready = max(self.outside.block, *ends) + LEAD_BLOCKS
        round = self.run.round(self.run.round_at(ready) + 1)
        prepare(round)
        if self.plan.hurry:
            self.reach(max(ends) + LEAD_BLOCKS)
            if round.number > 1:
                self.settle(self.run.round(round.number - 1))
                self.recover()
            self.tell_devnet(skip_to=round.boundary - 1)
        return round

    def settle(self, round: Round) -> bool:
        """Wait until the round is sealed or skipped. True if a seal came."""

        def is_sealed():
            return self.outside.head.round >= round.number

        self.reach(round.boundary)
        seconds = PATIENCE_SECONDS + (round.end - round.boundary) * self.plan.block_seconds
        self.wait(lambda: self.outside.block >= round.end or is_sealed(), "an anchor", seconds)
        return is_sealed()

    def is_undisturbed(self, node: Node, number: int) -> bool:
        first, last = self.run.boundary(number) - LEAD_BLOCKS, self.run.boundary(number + 1) - 1
        return not node.was_disturbed(first, last)

    def find_seal(self, anchor: Anchor) -> Signed[Seal] | None:
        """From a node's disk if need be: the Hub lags when it or a coordinator has failed."""
        for node in filter(lambda node: node.hotkey, self.nodes.values()):
            with suppress(FileNotFoundError):
                blob = (self.state_of(node) / "blobs" / anchor.digest).read_bytes()
                if digest_of(blob) == anchor.digest:
                    return open_seal(self.run, blob, anchor.round)
        published = self.outside.seal(anchor.round)
        return published if published and published.ref.digest == anchor.digest else None

    def _is_well(self, node: Node) -> bool:
        status, seal = node.status(), self.find_seal(self.outside.head)
        if not (status and seal and status["phase"] in ("train", "wait")):
            return False
        try:
            pieces = [self.state_of(node) / "blobs" / digest for digest in seal.message.pieces]
            is_whole = all(digest_of(piece.read_bytes()) == piece.name for piece in pieces)
        except FileNotFoundError:
            return False
        return is_whole and status["state_digest"] == seal.message.state_digest
