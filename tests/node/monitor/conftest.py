from tests.node.inquiry.played import played

__all__ = ["played"]
