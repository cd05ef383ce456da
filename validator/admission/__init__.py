"""Who has joined the round. The `inbox` notes each miner's manifest until the close,
`attendance` says whom to wait for, and `manifests` who reduces which part."""

from protocol.validity import check_manifest
from validator.admission.manifests import (
    BANDWIDTH_CAP,
    Announcement,
    assign_reducers,
)

__all__ = ["BANDWIDTH_CAP", "Announcement", "assign_reducers", "check_manifest"]
