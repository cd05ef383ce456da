"""The miners that a run is planned for: their cards, their links and their speed."""

from dataclasses import dataclass

from node.owner.planning.hardware import (
    CPU,
    HOST_GIB_A_GPU,
    LINK,
    MINERS,
    MOST_HOST_GIB,
    VALIDATOR_LINK,
    Card,
    usual_card,
)
from node.owner.planning.wording import check_range
from node.owner.recipes import footprint
from node.owner.recipes.needs import validator_gpu_bytes
from protocol.spec import MAX_SEATS, RunSpec
from protocol.training.config import LocalConfig
from protocol.training.memory import ModelSize, estimate

UTILISATION = 0.4
"""The share of a card's peak rate that training is assumed to reach."""
RECOMPUTING = 4 / 3
"""Activation checkpointing repeats the forward pass."""
LAYER_SECONDS = 0.002
"""However small the batch, a step must launch each layer's kernels."""
MAX_LINK = 1_000_000
MOST_CORES = 8
"""Small batches gain little from more."""


def cpu_flops(threads: int) -> float:
    """The operations a second that training reaches on a CPU."""
    return UTILISATION * 1e12 * CPU.teraflops * min(threads, MOST_CORES)


@dataclass(frozen=True)
class Fleet:
    """Links are in Mbit/s, each way."""

    miners: int = MINERS
    card: Card | None = None
    link: float = LINK
    validator_link: float = VALIDATOR_LINK
    gpus_per_miner: int = 1
    tokens_per_second: float | None = None
    """One miner's, as `node bench` measured it."""
    host_gib: float | None = None
    """The memory of a miner's machine."""
    traffic: float | None = None
    """The most GB that a miner should send in a day."""
    seats: int | None = None
    """If there is to be room for more miners than are planned for."""

    def __post_init__(self) -> None:
        check_range("--miners", self.miners, 1, MAX_SEATS)
        check_range("--link", self.link, 0.1, MAX_LINK)
        check_range("--validator-link", self.validator_link, 0.1, MAX_LINK)
        check_range("--gpus-per-miner", self.gpus_per_miner, 1, 64)
        if self.host_gib is not None:
            check_range("--host-memory", self.host_gib, 1, 2**20)
        if self.traffic is not None:
            check_range("--traffic", self.traffic, 0.001, 1e6)

    @property
    def has_known_speed(self) -> bool:
        return bool(self.card or self.tokens_per_second)

    def card_for(self, size: ModelSize) -> Card | None:
        """None if the owner gave a speed and no card."""
        return self.card or (None if self.tokens_per_second else usual_card(size.total))

    def gpu_bytes(self, spec: RunSpec, size: ModelSize, *, checkpointing: bool) -> int:
        local = LocalConfig(activation_checkpointing=checkpointing)
        return estimate(size, spec.inner, local, gpus=self.gpus_per_miner).device

    def validator_gpus(self, spec: RunSpec, size: ModelSize) -> int:
        """One of the miners' cards if that will do, and else as many as a miner has."""
        gib = card.gib if (card := self.card_for(size)) else None
        return self.gpus_per_miner if gib and validator_gpu_bytes(spec, size) > gib * 2**30 else 1

    def host_bytes(self, spec: RunSpec, size: ModelSize) -> int:
        gpus = 0 if self.card_for(size) == CPU else self.gpus_per_miner
        return footprint.host_bytes(spec, size, gpus=gpus)

    def host_gib_for(self, size: ModelSize) -> float:
        """If the owner has not said, the most that such a machine is likely to have."""
        usual = HOST_GIB_A_GPU * self.gpus_per_miner if self.card_for(size) else MOST_HOST_GIB
        return self.host_gib or min(usual, MOST_HOST_GIB)

    def holds(self, spec: RunSpec, size: ModelSize, *, checkpointing: bool) -> bool:
        if (card := self.card_for(size)) is None or card.gib is None:
            return True
        return self.gpu_bytes(spec, size, checkpointing=checkpointing) <= card.gib * 2**30

    def speed(self, spec: RunSpec, size: ModelSize) -> float:
        """One miner's tokens a second."""
        if self.tokens_per_second:
            return self.tokens_per_second
        card = self.card or usual_card(size.total)
        # Six operations for each weight, four for a frozen one, and attention's twelve for each
        # pair of positions.
        attention = 12 * size.layers * size.width * spec.inner.sequence_length
        each = 4 + 2 * size.parameters / size.total
        flops = each * _active_parameters(size) + attention
        if not self.holds(spec, size, checkpointing=False):
            flops *= RECOMPUTING
        rate = self.gpus_per_miner * card.teraflops * 1e12 * UTILISATION / flops
        return min(rate, spec.inner.page_tokens / (size.layers * LAYER_SECONDS))


def _active_parameters(size: ModelSize) -> int:
    """In a mixture of experts, a token passes through only some of them."""
    if not size.experts:
        return size.total
    layer = size.width * (4 * size.width + 3 * size.feed_forward)
    return min(size.embeddings + size.layers * layer, size.total)
