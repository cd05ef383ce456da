"""Logging each round to Weights & Biases. Whatever goes wrong there, the node goes on."""

import asyncio
import importlib
import importlib.util
import logging
import re
from pathlib import Path
from typing import Any

from node.monitor.metrics import GAUGES
from node.monitor.status import NodeStatus
from protocol.base.errors import OperatorError
from protocol.messages import Status

log = logging.getLogger(__name__)

FINISH_SECONDS = 3.0


class Tracker:
    def __init__(self, destination: str, folder: Path) -> None:
        if not re.fullmatch(r"([\w.-]{1,64}/)?[\w.-]{1,128}", destination):
            raise OperatorError("--wandb names no project; write it as PROJECT or ENTITY/PROJECT")
        if importlib.util.find_spec("wandb") is None:
            raise OperatorError("--wandb needs the wandb extra; run `pip install wandb`")
        self._entity, _, self._project = destination.rpartition("/")
        self._folder = folder
        self._session: Any = None
        self._logged: tuple[str | None, int] = None, 0

    async def note(self, status: NodeStatus) -> None:
        """One row for each round, once its verdict is in."""
        if not status.verdicts or self._logged == (status.run, status.verdicts[-1].round):
            return
        is_same_run = self._logged[0] == status.run
        self._logged = status.run, status.verdicts[-1].round
        try:
            if not is_same_run:
                await self.finish()
            await asyncio.to_thread(self._log, status)
        except Exception as error:  # noqa: BLE001  (its errors have no common base)
            log.warning("could not log to Weights & Biases: %s; the next round will try", error)

    async def finish(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            try:
                await asyncio.wait_for(asyncio.to_thread(session.finish), FINISH_SECONDS)
            except Exception as error:  # noqa: BLE001  (as above)
                log.warning("Weights & Biases may lack the last round: %r", error)

    def _log(self, status: NodeStatus) -> None:
        if self._session is None:
            self._session = self._open(status)
        verdict = status.verdicts[-1]
        row = status.model_dump(
            include={*GAUGES, "bytes_sent", "bytes_received"}, exclude_none=True
        )
        row |= {"success": int(verdict.status is Status.SUCCESS), "tokens": verdict.tokens}
        self._session.log(row, step=verdict.round, commit=True)

    def _open(self, status: NodeStatus) -> Any:
        wandb = importlib.import_module("wandb")
        # Left alone it uploads the console, the command line and the code, none of them redacted.
        settings = wandb.Settings(
            console="off", x_disable_meta=True, disable_git=True, save_code=False, silent=True
        )
        return wandb.init(
            entity=self._entity or None,
            project=self._project,
            group=status.run,
            name=f"{status.role}-{status.uid}",
            config=status.model_dump(include={"role", "hotkey", "uid", "run"}),
            dir=self._folder,
            settings=settings,
        )
