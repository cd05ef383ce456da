"""One reading of the subnet, which needs no hotkey."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from protocol.base.interfaces import Address, Chain, Neuron, Written
from protocol.commitments import Commitment
from protocol.run import Run


@dataclass(frozen=True)
class Subnet:
    block: int
    neurons: Mapping[str, Neuron]
    written: Mapping[str, Written]

    @classmethod
    async def read(cls, chain: Chain) -> Self:
        block = await chain.finalized_block()
        neurons = {neuron.hotkey: neuron for neuron in await chain.neurons(block)}
        return cls(block, neurons, await chain.commitments(block))

    def other_validators(self, run: Run, me: str | None) -> list[Address]:
        number = run.round_at(self.block)
        commitments = (
            Commitment.parse(self.written[hotkey].data, run.id)
            for hotkey, neuron in self.neurons.items()
            if hotkey in self.written and hotkey != me and run.is_validator(neuron, number)
        )
        return [Address(each.peer_id, each.multiaddrs) for each in commitments if each]
