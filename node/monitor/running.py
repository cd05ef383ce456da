"""Finding the nodes that run in a home. Light, so that `node status` answers at once."""

import json
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 5.0
_LIMIT = 2**22


@dataclass(frozen=True)
class Listing:
    name: str
    hotkey: str
    url: str

    def encode(self) -> bytes:
        return json.dumps({"version": 1, **vars(self)}).encode()


def listings(folder: Path) -> list[Listing]:
    """A killed node leaves its listing behind: only `ask_status` tells who is running."""
    found = []
    for path in sorted(folder.glob("*.json")):
        try:
            entry = json.loads(path.read_bytes())
            found.append(Listing(str(entry["name"]), str(entry["hotkey"]), str(entry["url"])))
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return found


def ask_status(listing: Listing) -> dict[str, Any] | None:
    status = ask_node(listing, "/status")
    # The port may have passed to another node.
    return status if status.get("hotkey") == listing.hotkey else None


def ask_node(listing: Listing, path: str) -> dict[str, Any]:
    """Empty if it does not answer."""
    connection = HTTPConnection(urlsplit(listing.url).netloc, timeout=TIMEOUT_SECONDS)
    try:
        connection.request("GET", path)
        answer = json.loads(connection.getresponse().read(_LIMIT))
    except (OSError, HTTPException, ValueError):
        return {}
    finally:
        connection.close()
    return answer if isinstance(answer, dict) else {}
