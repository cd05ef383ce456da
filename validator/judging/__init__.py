"""A verdict for every UID. The `peer_checker` probes peers and checks reducers,
`appeals` screens those whom the seal leaves out, and `verdicts` decides from that and the seal.
`dial_back` lets a peer test its own port."""

from validator.judging.verdicts import Observations, judge

__all__ = ["Observations", "judge"]
