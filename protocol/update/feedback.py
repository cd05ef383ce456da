"""A miner's error feedback: what a codec leaves out of one contribution goes into the next."""

import torch
from torch import Tensor

from protocol.base.errors import InvalidError
from protocol.update import packing
from protocol.update.on_device import encode_on_gpu
from protocol.update.packing import Bytes
from protocol.update.rule import UpdateRule


class ErrorFeedback:
    """Two flat vectors in host memory, which let a miner train on during the all-reduce."""

    def __init__(self, rule: UpdateRule, gpu: torch.device | None = None) -> None:
        self.rule = rule
        self._gpu = gpu
        self.ref = torch.zeros(rule.layout.size)
        """The weights from which progress is counted."""
        self.buffer = torch.zeros(rule.layout.size)
        """Progress that no contribution has carried yet."""

    def reset(self, weights: Tensor) -> None:
        self.ref.copy_(weights)
        self.clear()

    def clear(self) -> None:
        self.buffer.zero_()

    def contribute(self, local: Tensor) -> list[bytes]:
        """At a boundary: one payload for each part, taken out of the buffer."""
        return [self._contribute(index, local) for index in range(self.rule.layout.parts)]

    def give_back(self, index: int, payload: Bytes) -> None:
        """After a skipped round: return one of our own payloads to the buffer."""
        self._add(index, payload, 1)

    def rebase(self, index: int, global_weights: Tensor, out: Tensor) -> None:
        """At apply: write into the flat `out` how far this part's local weights must move."""
        span = self.rule.layout.span(index)
        torch.sub(global_weights, self.ref[span], out=out[span])
        self.ref[span] = global_weights
        if self.rule.config.unsent == "weights":
            # Else the miner would find the same progress again each round, until it is sent.
            out[span].sub_(self.buffer[span])
            self.buffer[span].zero_()

    def _contribute(self, index: int, local: Tensor) -> bytes:
        span = self.rule.layout.span(index)
        buffer, ref, weights = self.buffer[span], self.ref[span], local[span]
        for chunk in packing.chunks(len(buffer)):
            progress = ref[chunk].sub_(weights[chunk])
            buffer[chunk].mul_(self.rule.config.feedback_decay).add_(progress)
            progress.copy_(weights[chunk])
        if self._gpu:
            payload = encode_on_gpu(self.rule.codec, buffer, self._gpu)
        else:
            payload = self.rule.encode(index, buffer)
        self._add(index, payload, -1)
        return payload

    def _add(self, index: int, payload: Bytes, sign: int) -> None:
        buffer = self.buffer[self.rule.layout.span(index)].numpy()
        try:
            for where, values in self.rule.stretches(index, payload):
                values *= sign
                buffer[where] += values
        except InvalidError:
            # Training diverged. The payload still goes out, so that the verdict says so,
            # but it must not spoil the rounds after it.
            buffer.fill(0)
