"""Reading any run's rounds, verdicts and weights, with no wallet."""

import asyncio
import tempfile
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from safetensors.torch import load_file
from torch import Tensor

from node.api.background import Background, StrPath, locate
from node.backends import open_observer
from node.monitor.observer import Observer
from node.system.home import Home
from node.system.settings import Target
from node.tools.download import save_checkpoint
from protocol.base.errors import InvalidError, NotFoundError, OperatorError
from protocol.spec import RunSpec

T = TypeVar("T")


@dataclass(frozen=True)
class Verdict:
    uid: int
    hotkey: str
    status: str
    """SUCCESS, FAIL, NON_PARTICIPATING or NOT_ALIVE."""
    code: str
    reason: str
    tokens: int
    """Those that were merged. For a custom model, steps."""
    share: float
    """Of the validator's weights, after this round."""


@dataclass(frozen=True)
class Round:
    number: int
    state_digest: str
    held_out_loss: float | None
    verdicts: tuple[Verdict, ...]


def open_run(
    *,
    join: str | None = None,
    repo: str | None = None,
    network: str | None = None,
    devnet: str | None = None,
    home: StrPath | None = None,
) -> "RunReader":
    """Each argument is the flag of `node explain` with that name. With none, the home's own run."""
    folder, target = locate(home, Target(repo, network, devnet=devnet, join=join))
    return RunReader(Home.open(folder), target)


class RunReader:
    """Made by `open_run`. A `with` block closes it."""

    def __init__(self, home: Home, target: Target) -> None:
        opened: Future[Observer] = Future()

        async def stay_open() -> None:
            async with open_observer(home, target) as observer:
                opened.set_result(observer)
                await asyncio.Event().wait()

        self._home = home
        self._background = Background(stay_open())
        try:
            self._observer = self._result(opened)
        except BaseException:
            self._background.stop()
            raise

    @property
    def spec(self) -> RunSpec:
        """The run's spec as it was launched, without amendments."""
        return self._observer.run.spec

    def last_round(self) -> int:
        """The last round whose verdicts are published, or 0."""

        async def read() -> int:
            archive = self._observer.archive
            return (await archive.index(await archive.latest())).judged

        return self._call(read())

    def round(self, number: int) -> Round | None:
        """None for a round that was skipped, is not judged yet, or is no longer kept."""
        return self._call(self._read_round(number))

    def weights(self, revision: str = "main") -> dict[str, Tensor]:
        """The published checkpoint's tensors, by name. `revision` may be a tag, such as `final`."""
        hub, repo = self._observer.archive.hub, self._observer.run.repo
        with tempfile.TemporaryDirectory(dir=self._home.root) as scratch:
            self._call(save_checkpoint(hub, repo, revision, folder := Path(scratch, "model")))
            files = map(load_file, sorted(folder.glob("model*.safetensors")))
            return {name: tensor.clone() for file in files for name, tensor in file.items()}

    def close(self) -> None:
        if not self._background.is_inherited:
            self._background.stop()
            wait([self._background.outcome])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _read_round(self, number: int) -> Round | None:
        observer = self._observer
        await observer.read_chain()  # for amendments that name other coordinators
        commit = await observer.archive.latest()
        try:
            report = await observer.report(commit, number)
            seal = await observer.archive.seal(commit, number)
        except NotFoundError:
            return None
        if seal.ref.digest != report.seal:
            raise InvalidError(f"round {number}'s verdicts are about another seal")
        verdicts = (
            Verdict(
                *(each.uid, each.hotkey, each.status.value, str(each.code), each.reason),
                *(each.tokens, report.shares.get(each.uid, 0.0)),
            )
            for each in report.verdicts
        )
        loss = report.held_out.loss if report.held_out else None
        return Round(number, seal.message.state_digest, loss, tuple(verdicts))

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        if self._background.is_inherited:
            work.close()
            raise OperatorError("this reader is the parent process's; call `open_run` in this one")
        if self._background.outcome.done():
            work.close()
            return self._result(Future())
        return self._result(self._background.submit(work))

    def _result(self, future: Future[T]) -> T:
        outcome = self._background.outcome
        either: list[Future[Any]] = [future, outcome]
        wait(either, return_when=FIRST_COMPLETED)
        if outcome.done():
            outcome.result()
            raise OperatorError("this reader is closed; call `open_run` again")
        return future.result()
