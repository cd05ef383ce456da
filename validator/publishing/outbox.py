"""Large files on their way to the Hub. They stay on disk until then, so a restart resumes."""

import asyncio
import shutil
from collections.abc import Callable
from pathlib import Path


class Outbox:
    """One kind of file: a folder for each round, which appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for draft in folder.glob(".*"):
            shutil.rmtree(draft, ignore_errors=True)

    def rounds(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("[0-9]*"))

    def files(self, number: int) -> dict[str, Path]:
        """By their paths on the Hub."""
        top = self._folder / str(number)
        return {str(path.relative_to(top)): path for path in top.rglob("*") if path.is_file()}

    async def add(self, number: int, write: Callable[[Path], None]) -> None:
        draft = self._folder / f".{number}"
        draft.mkdir(parents=True, exist_ok=True)
        try:
            await asyncio.to_thread(write, draft)
            self.remove(number)
            draft.rename(self._folder / str(number))
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def move(self, number: int, to: "Outbox") -> None:
        to._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / str(number)).rename(to._folder / str(number))

    def remove(self, *numbers: int) -> None:
        for number in numbers:
            shutil.rmtree(self._folder / str(number), ignore_errors=True)
