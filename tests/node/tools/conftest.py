from tests.node.tools.played import played, sampled

__all__ = ["played", "sampled"]
