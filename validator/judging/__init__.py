"""A verdict for every UID. The `peer_checker` probes peers, and `verdicts` decides from that and
the seal. `dial_back` lets a peer test its own port."""

from validator.judging.verdicts import Observations, judge

__all__ = ["Observations", "judge"]
