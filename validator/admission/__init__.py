"""Who has announced a manifest. The `inbox` notes each until the close, and `attendance` says whom
to wait for."""

from protocol.validity import check_manifest
from validator.admission.inbox import Announcement

__all__ = ["Announcement", "check_manifest"]
