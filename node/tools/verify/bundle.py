"""A file of blobs laid end to end, as the Hub holds a round's contributions and reduced parts."""

from pathlib import Path

from protocol.base.errors import InvalidError
from protocol.base.signing import digest_of
from protocol.messages import BlobRef


class Bundle:
    """Take its blobs in order, which checks them; then read them by digest in any order."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._end = 0
        self._places: dict[str, tuple[int, int]] = {}

    def take(self, ref: BlobRef, what: str) -> bytes:
        blob = self._at(self._end, ref.length)
        if len(blob) < ref.length:
            raise InvalidError(f"{self._file.name} ends before {what} does")
        if (found := digest_of(blob)) != ref.digest:
            raise InvalidError(f"{what} has the digest {found}, but {ref.digest} was signed")
        self._places[ref.digest] = self._end, ref.length
        self._end += ref.length
        return blob

    def check_end(self) -> None:
        if extra := self._file.stat().st_size - self._end:
            raise InvalidError(f"{self._file.name} has {extra:,} bytes that nobody signed")

    def read(self, digest: str) -> bytes:
        return self._at(*self._places[digest])

    def _at(self, start: int, length: int) -> bytes:
        with self._file.open("rb") as stream:
            stream.seek(start)
            return stream.read(length)
