"""Contributing with a model that has running statistics.

The weights are sent and saved as changes. The statistics are sent and saved as they are, because a
change that is added to other values can give a negative variance.
"""

from pathlib import Path

from torch import Tensor

from node.miner import state_file
from node.miner.contributor import Contributor
from node.miner.own_model import OwnTrainer
from node.miner.saver import Saver
from protocol.run import Round


class StatisticsContributor(Contributor):
    """For a run whose rule is a `RuleWithStatistics`, and a loop with an `OwnTrainer`."""

    async def restore(self) -> None:
        trainer, layout = self.inner_loop.trainer, self._rule.layout
        assert isinstance(trainer, OwnTrainer)
        self._span = span = layout.span(layout.parts - 1)
        trainer.global_statistics = self.feedback.ref[span]
        self._saver = _Saver(self._saver.folder, span.start)
        await super().restore()
        self._saved_statistics = self._scratch[span].clone()

    def encode(self, round: Round, local: Tensor) -> list[bytes]:
        *payloads, _ = super().encode(round, local)
        self.feedback.buffer[self._span] = 0
        return [*payloads, self._rule.encode(len(payloads), local[self._span])]

    def _restart_from(self, weights: Tensor, keep_optimizer: bool, keep_claims: bool) -> None:
        if keep_claims:  # these are the weights that we saved
            weights[self._span] = self._saved_statistics
        super()._restart_from(weights, keep_optimizer, keep_claims)


class _Saver(Saver):
    def __init__(self, folder: Path, trained: int) -> None:
        super().__init__(folder)
        self._trained = slice(trained)

    async def save_progress(self, notes: state_file.Notes, local: Tensor, ref: Tensor) -> None:
        def write() -> None:
            local[self._trained].sub_(ref[self._trained])
            state_file.save_progress(self.folder, state_file.Saved(notes, local))

        await self._try(write)
