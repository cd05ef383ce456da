"""A parameter as an optimizer sees it, and how a process that holds some of its rows gets all."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Weight:
    """A parameter, and the rows of it that this process updates: all, unless it is sharded."""

    name: str
    shape: tuple[int, ...]
    values: Tensor
    rate_scale: float
    hidden_matrix: bool


class Sharding:
    """Turns a stack of equally shaped tensors' rows into whole tensors, and back.

    One process holds everything, so there is nothing to do. Under FSDP2 each rank gets a share of
    the stack's tensors: see `ranks`.
    """

    count = 1
    """Of processes."""

    def share(self, count: int) -> int:
        """How many whole tensors of a stack this process gets."""
        return -(-count // self.count)

    def gather(self, stack: Tensor, shape: tuple[int, ...]) -> Tensor:
        return stack

    def scatter(self, whole: Tensor, like: Tensor) -> Tensor:
        """This process's rows again, shaped `like` the stack that was gathered."""
        return whole


UNSHARDED = Sharding()
