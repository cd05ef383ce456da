"""Rewriting a command line into the form that the parser knows."""

from collections.abc import Collection, Sequence

OLDER_FLAGS = {
    "--wallet.name": "--wallet",
    "--wallet.hotkey": "--wallet-hotkey",
    "--wallet.path": "--wallet-path",
    "--subtensor.network": "--network",
    "--subtensor.chain_endpoint": "--network",
    "--axon.port": "--port",
    "--dht.port": "--port",
    "--axon.external_ip": "--external-ip",
    "--dht.ip": "--external-ip",
    "--axon.external_port": "--external-port",
}
"""Older command lines often have both flags of one setting. The later one here wins."""


def normalise(arguments: Sequence[str]) -> list[str]:
    """With `--config` before the command, and the older flags under today's names."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    rest, found = _extract(arguments[:end], {"--config", *OLDER_FLAGS})
    config = [f"--config={found['--config']}"] if "--config" in found else []
    renamed = {new: found[old] for old, new in OLDER_FLAGS.items() if old in found}
    given = {word.partition("=")[0] for word in rest}
    added = [f"{flag}={value}" for flag, value in renamed.items() if flag not in given]
    return [*config, *rest, *added, *arguments[end:]]


def _extract(arguments: Sequence[str], flags: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The other arguments, and these flags' values. One that lacks a value is left to fail."""
    rest, found, waiting = [], {}, list(arguments)
    while waiting:
        word = waiting.pop(0)
        flag, joined, value = word.partition("=")
        if flag in flags and joined:
            found[flag] = value
        elif flag in flags and waiting and not waiting[0].startswith("--"):
            found[flag] = waiting.pop(0)
        else:
            rest.append(word)
    return rest, found
