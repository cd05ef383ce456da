"""Translates huggingface_hub's errors into ours."""

import re

import httpx2
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalTokenNotFoundError,
    RepositoryNotFoundError,
)

from protocol.base.errors import (
    ConflictError,
    NotFoundError,
    QuotaError,
    RefusedError,
    UnavailableError,
)

LIBRARY_ERRORS = (httpx2.HTTPError, OSError, RuntimeError, ValueError, LookupError, TypeError)
"""The library parses answers without checking them, so a garbled one can raise any of these."""

TOKEN_CURE = "Set HF_TOKEN to a token with access to this repo, or run `hf auth login`"

_QUOTA = re.compile(r"storage (space|limit|quota)", re.IGNORECASE)
_QUOTA_CURE = (
    "Delete other repos of that account, or buy more storage; what a squash frees shows within "
    "36 hours"
)
_DEFAULT_WAIT_SECONDS = 60.0
_MAX_WAIT_SECONDS = 3600.0
_MAX_DETAIL_CHARS = 200
_SECRETS = re.compile(r"hf_[A-Za-z0-9]{8,}|Bearer \S+|\?\S+")
"""Tokens, and the queries of signed URLs."""


def failure_of(error: BaseException) -> UnavailableError:
    if isinstance(error, UnavailableError):
        return error
    if isinstance(error, RuntimeError) and error.__cause__ is not None:
        return failure_of(error.__cause__)
    if isinstance(error, HfHubHTTPError):
        # To a stranger the Hub says 401 for a missing repo, so as not to reveal private ones.
        hidden = isinstance(error, RepositoryNotFoundError) and not isinstance(
            error, GatedRepoError
        )
        if hidden and error.response.request.method == "GET":
            return NotFoundError("there is no such repo, or it is private")
        if error.response.status_code == 403 and _QUOTA.search(str(error)):
            return QuotaError(f"the account's storage is full. {_QUOTA_CURE}")
        return status_failure(error.response)
    if isinstance(error, LocalTokenNotFoundError):
        return RefusedError(f"there is no token. {TOKEN_CURE}")
    if isinstance(error, HFValidationError):
        return NotFoundError("that is not a repo's name")
    if isinstance(error, httpx2.HTTPError):
        return UnavailableError(f"the answer broke off ({type(error).__name__})")
    return UnavailableError(f"{type(error).__name__}: {_printable(str(error))}")


def status_failure(response: httpx2.Response) -> UnavailableError:
    status = response.status_code
    detail = _printable(response.headers.get("X-Error-Message", response.reason_phrase))
    said = f"it answered {status} ({detail})"
    if status == 404:
        return NotFoundError(said)
    if status in (409, 412):
        return ConflictError(said)
    if status in (401, 403):
        return RefusedError(f"{said}. {TOKEN_CURE}")
    wait = _wait_asked(response)
    return UnavailableError(said, _DEFAULT_WAIT_SECONDS if wait is None and status == 429 else wait)


def _wait_asked(response: httpx2.Response) -> float | None:
    asked = re.fullmatch(r"(\d+(?:\.\d+)?)", response.headers.get("Retry-After", ""))
    if asked is None and response.status_code == 429:
        asked = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return min(float(asked[1]), _MAX_WAIT_SECONDS) if asked else None


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in _SECRETS.sub("…", text))[
        :_MAX_DETAIL_CHARS
    ]
