"""The interface of a codec, and its two implementations. Importing this does not import torch.

A codec turns one part of a contribution, or of the roster's mean, into bytes and back. The byte
formats themselves are in `dense` and `sparse`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from protocol.update import dense, packing, sizes, sparse
from protocol.update.packing import Bytes, Floats, Indices, Kind

Stretch = tuple[slice | Indices, Floats]
"""Some of a part's values, and where they belong."""


@dataclass(frozen=True)
class Codec(ABC):
    """`size` is always the part's number of values. Bad bytes raise `InvalidError`."""

    bits: int
    result_bits: int
    k: int

    sends_every_value: ClassVar[bool]

    @abstractmethod
    def max_payload(self, size: int) -> int:
        """The most bytes that `encode` gives."""

    @abstractmethod
    def max_result(self, size: int, members: int | None) -> int:
        """The most bytes that `encode_result` gives; with no `members`, for any roster."""

    @abstractmethod
    def encode(self, values: Floats) -> bytes: ...

    @abstractmethod
    def decode(self, payload: Bytes, size: int) -> Iterable[Stretch]:
        """Only the values that were sent, in fresh arrays."""

    @abstractmethod
    def encode_result(self, values: Floats) -> bytes: ...

    @abstractmethod
    def decode_result(self, result: Bytes, size: int) -> Iterator[tuple[slice, Floats]]:
        """Every value, a chunk at a time, in fresh arrays."""


class DenseCodec(Codec):
    sends_every_value = True

    def max_payload(self, size: int) -> int:
        return sizes.dense_bytes(size, self.bits)

    def max_result(self, size: int, members: int | None) -> int:
        return sizes.dense_bytes(size, self.result_bits)

    def encode(self, values: Floats) -> bytes:
        return dense.encode(values, self.bits)

    def decode(self, payload: Bytes, size: int) -> Iterable[Stretch]:
        return dense.decode_chunks(payload, size, self.bits)

    def encode_result(self, values: Floats) -> bytes:
        return dense.encode(values, self.result_bits)

    def decode_result(self, result: Bytes, size: int) -> Iterator[tuple[slice, Floats]]:
        return dense.decode_chunks(result, size, self.result_bits)


class SparseCodec(Codec):
    """A result has the coordinates that somebody sent, until it is shorter to send them all."""

    sends_every_value = False

    def max_payload(self, size: int) -> int:
        return sizes.max_sparse_bytes(size, sizes.max_entries(size, self.k), self.bits)

    def max_result(self, size: int, members: int | None) -> int:
        whole = sizes.dense_bytes(size, self.result_bits)
        if members is None:
            return whole
        entries = min(members * sizes.max_entries(size, self.k), size)
        return min(whole, sizes.max_sparse_bytes(size, entries, self.result_bits))

    def encode(self, values: Floats) -> bytes:
        indices = sparse.largest(values, self.k)
        return sparse.encode(indices, values[indices], len(values), self.bits)

    def decode(self, payload: Bytes, size: int) -> Iterable[Stretch]:
        return [sparse.decode(payload, size, self.bits, self.k)]

    def encode_result(self, values: Floats) -> bytes:
        size, bits, indices = len(values), self.result_bits, np.flatnonzero(values != 0)
        if sizes.sparse_bytes(size, len(indices), bits) <= sizes.dense_bytes(size, bits):
            return sparse.encode(indices, values[indices], size, bits)
        return dense.encode(values, bits)

    def decode_result(self, result: Bytes, size: int) -> Iterator[tuple[slice, Floats]]:
        if result[1:2] == bytes([Kind.DENSE]):
            yield from dense.decode_chunks(result, size, self.result_bits)
            return
        indices, values = sparse.decode(result, size, self.result_bits)
        for chunk in packing.chunks(size):
            inside = slice(*indices.searchsorted([chunk.start, chunk.stop]))
            spread = np.zeros(chunk.stop - chunk.start, np.float32)
            spread[indices[inside] - chunk.start] = values[inside]
            yield chunk, spread


CODECS: Mapping[str, type[Codec]] = {"dense": DenseCodec, "sparse": SparseCodec}
