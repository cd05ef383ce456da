"""A round's large files, written from the blob store under the paths that they have on the Hub."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from transformers import PretrainedConfig

from protocol.base.errors import InvalidError, NotFoundError
from protocol.messages import Manifest, Seal
from protocol.messages.reduction import open_manifest
from protocol.state.archive import CONTRIBUTIONS, REDUCED, SAMPLE, round_path
from protocol.state.checkpoint import write_checkpoint
from protocol.state.global_state import GlobalState


class Packer:
    """The writing methods block, and belong in a worker thread."""

    def __init__(
        self, config: PretrainedConfig, state: GlobalState, *, with_contributions: bool
    ) -> None:
        self._config = config
        self._rule = state.rule
        self._store = state.store
        self._with_contributions = with_contributions

    def contributions(self, seal: Seal) -> list[str]:
        """Each member's manifest, parts and receipts, in roster order; nothing if we lack some."""
        with suppress(NotFoundError, InvalidError):
            return [
                ref.digest
                for member, manifest in zip(seal.roster, self._manifests(seal), strict=True)
                for ref in (member.manifest, *manifest.blobs)
            ]
        return []

    def write_round(self, seal: Seal, folder: Path) -> None:
        """Leaves out a file whose blobs we do not have."""
        bundles = {REDUCED: [ref.digest for ref in seal.reduced]}
        if self._with_contributions:
            bundles[CONTRIBUTIONS] = self.contributions(seal)
        for name, digests in bundles.items():
            if digests and all(map(self._store.has, digests)):
                self.join(digests, folder / round_path(seal.round, name))

    def write_sample(self, seal: Seal, base: Seal, parts: Sequence[int], folder: Path) -> None:
        digests, manifests = [each.manifest.digest for each in seal.roster], self._manifests(seal)
        for index in parts:
            digests += [base.pieces[index], *(each.parts[index].digest for each in manifests)]
        self.join(digests, folder / round_path(seal.round, SAMPLE))

    def write_weights(self, seal: Seal, folder: Path) -> None:
        files = write_checkpoint(
            self._config, self._rule, lambda index: self._store.get(seal.pieces[index]), folder
        )
        for path in folder.iterdir():
            if path.is_file() and path.name not in files:
                path.unlink()

    def join(self, digests: Iterable[str], file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            for digest in digests:
                stream.write(self._store.get(digest))

    def _manifests(self, seal: Seal) -> list[Manifest]:
        return [
            open_manifest(self._rule, seal, member, self._store.get(member.manifest.digest))
            for member in seal.roster
        ]
