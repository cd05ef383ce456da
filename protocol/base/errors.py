"""The three kinds of failure that we expect. Anything else is a bug, and stops the process."""

import errno

from protocol.base.reasons import Cause, Code


class OperatorError(Exception):
    """Only the operator can mend this. The message names the cause and the cure."""


class InvalidError(Exception):
    """Bytes from a peer, the chain or the Hub break the protocol. The message can be a verdict."""

    def __init__(self, message: str, code: Code = Code.MALFORMED) -> None:
        super().__init__(message)
        self.cause = Cause(code, message)


class UnavailableError(Exception):
    """A peer, the chain or the Hub did not do it this time; asking again later may work."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NotFoundError(UnavailableError):
    """The repo, file or blob is not there, or not yet."""


class OwnFaultError(UnavailableError):
    """Our own machine failed, so the attempt says nothing about the peer."""


class NoAddressError(UnavailableError):
    """That hotkey has never said where it can be reached."""


class ConflictError(UnavailableError):
    """The repo moved on since the parent commit was read."""


class NotSentError(UnavailableError):
    """A write certainly did not happen, so sending it again cannot make it happen twice."""


class RefusedError(UnavailableError):
    """The other side understood and said no: no access, no permit, over a limit."""


class QuotaError(RefusedError):
    """The Hub stores no more large files for this account."""


def is_exhaustion(error: OSError) -> bool:
    """Whether this machine has run out of something that it needs to open a file or a socket."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def disk_trouble(error: OSError) -> str:
    if is_exhaustion(error):
        return f"this machine is at a limit ({error}); `node doctor` checks its files and memory"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"we may not write there ({error}); give the home folder to this user"
    return f"the disk failed ({error}); free some space in the home folder"
