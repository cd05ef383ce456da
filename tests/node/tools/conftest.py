from tests.node.tools.played import played

__all__ = ["played"]
