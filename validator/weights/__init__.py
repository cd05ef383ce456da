"""Chain weights, which are the miners' pay. `pay` computes them from the history, and
the `setter` writes them as often as the chain allows."""

from validator.weights.pay import shares

__all__ = ["shares"]
