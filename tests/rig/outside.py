"""What a devnet's chain and Hub hold. It is read from their disk, which no fault or link hides."""

import json
from pathlib import Path

from node.stores.ledger import Ledger
from node.stores.repos import Repo
from node.system.home import Home
from protocol.commitments import find_head
from protocol.messages import Anchor, Report, Seal, Signed, open_signed
from protocol.run import Run
from protocol.state import archive


class Outside:
    def __init__(self, home: Path) -> None:
        self._folder = Home(home).devnet
        info = json.loads(Home(home).devnet_file.read_bytes())
        self.url, repo = info["hub"], info["global_repo"]
        first = (archive.UPGRADE_SEAL, archive.round_path(0, archive.SEAL))
        genesis = self.file(repo, first[0]) or self.file(repo, first[1])
        self.run = Run(self.file(repo, archive.SPEC), genesis)

    def ledger(self) -> Ledger:
        return Ledger.load((self._folder / "ledger.json").read_bytes())

    @property
    def block(self) -> int:
        return self.ledger().finalized

    @property
    def head(self) -> Anchor:
        ledger = self.ledger()
        return find_head(self.run, ledger.commitments(ledger.finalized))

    def repo_folder(self, repo: str) -> Path:
        return self._folder / "hub" / repo

    def file(self, repo: str, path: str) -> bytes | None:
        while (stored := Repo(self.repo_folder(repo))).refs.main:
            try:
                file = stored.read(stored.refs.main).files.get(path)
                return stored.blob_path(file.sha256).read_bytes() if file else None
            except FileNotFoundError:
                if Repo(self.repo_folder(repo)).refs.main == stored.refs.main:
                    raise  # otherwise the history was squashed as we read
        return None

    def index(self) -> archive.Index:
        return archive.Index.model_validate_json(self.file(self.run.repo, archive.INDEX))

    def seal(self, number: int) -> Signed[Seal] | None:
        if number == self.run.genesis.message.round:
            return self.run.genesis
        blob = self.file(self.run.repo, archive.round_path(number, archive.SEAL))
        return archive.open_seal(self.run, blob, number) if blob else None

    def report(self, number: int, repo: str) -> Report | None:
        blob = self.file(repo, archive.round_path(number, archive.REPORT))
        return open_signed(Report, blob, self.run.id).message if blob else None
