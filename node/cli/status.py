"""`node status`."""

import json
from typing import Any

from node.cli import options
from node.settings import DEFAULT_HOME
from protocol.errors import OperatorError


def command(
    wallet_hotkey: options.HotkeyOption = None,
    as_json: options.JsonOption = False,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Report on the nodes that run in this home."""
    from node.home import Home
    from node.monitor.running import ask_status, listings

    listed = listings(Home(home.expanduser()).running)
    asked = (ask_status(each) for each in listed if wallet_hotkey in (None, each.name, each.hotkey))
    statuses = [status for status in asked if status]
    if not statuses:
        which = f"no node with the hotkey {wallet_hotkey!r}" if wallet_hotkey else "no node"
        raise OperatorError(
            f"{which} is running in {home}; start one with `node run`, or check --home"
        )
    if as_json:
        print(json.dumps(_the_one(statuses)))
        return
    for status in statuses:
        print(
            f"{status['name']} ({status['role']}, UID {status['uid']}): {status['phase']}; "
            f"round {status['round']}, state {str(status['state_digest'])[:12]}, {status['url']}"
        )


def _the_one(statuses: list[dict[str, Any]]) -> dict[str, Any]:
    """Of several, the one that was started with no --wallet-hotkey."""
    unnamed = [status for status in statuses if status["name"] == status["role"]]
    candidates = statuses if len(statuses) == 1 else unnamed
    if len(candidates) != 1:
        names = ", ".join(status["name"] for status in statuses)
        raise OperatorError(f"several nodes are running ({names}); choose one with --wallet-hotkey")
    if candidates[0]["state_digest"] is None:
        raise OperatorError(f"{candidates[0]['name']} is still starting; ask again in a moment")
    return candidates[0]
