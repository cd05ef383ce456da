"""Settings from files. They become the variables that are not set yet, so that one parser checks
every value, wherever it came from."""

import io
import re
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from protocol.base.errors import OperatorError

NO_FILES = "none"
"""Given as the config file's name, this means: read no file, not even `.env`."""
DOTENV = Path(".env")
MAX_FILE_BYTES = 64 * 1024

BTCLI_VARIABLES = {
    "SWARM_NETWORK": "BT_NETWORK",
    "SWARM_WALLET": "BT_WALLET",
    "SWARM_WALLET_HOTKEY": "BT_WALLET_HOTKEY",
    "SWARM_WALLET_PATH": "BT_WALLET_PATH",
}
FLAGLESS_VARIABLES = {
    "SWARM_HOTKEY": "The hotkey itself: its mnemonic, its seed as `0x…`, or its file's content.",
    "SWARM_PROVIDER": "`none` ignores the variables of Vast.ai and RunPod.",
    "SWARM_PROGRESS": "`none` drops the lines that say what a silent command is doing.",
    "HF_TOKEN": "A Hub token that may write. By default, the one from `hf auth login`.",
    "WANDB_API_KEY": "The key for Weights & Biases.",
}
"""These have no flag: most are secrets, and any user of a machine can read a command line."""

_OUR_LINE = re.compile(r"\b(SWARM_|BT_|HF_TOKEN)")


def variable_of(flag: str) -> str:
    return "SWARM_" + flag.removeprefix("--").upper().replace("-", "_")


def variables_of(flag: str) -> list[str]:
    """The variables that can give this flag's value. The first one that is set wins."""
    ours = variable_of(flag)
    return [ours, BTCLI_VARIABLES[ours]] if ours in BTCLI_VARIABLES else [ours]


def load_files(
    config: Path | None, known: Collection[str], environment: MutableMapping[str, str]
) -> None:
    """The config file, and then `.env` in the working folder. `known` are the flags' variables."""
    if str(config) == NO_FILES:
        return
    known = {*known, *FLAGLESS_VARIABLES}
    paths = [config.expanduser()] if config else []
    with suppress(OSError):  # the working folder may be closed to this user
        paths += [DOTENV] if DOTENV.is_file() else []
    for path in paths:
        parse = _parse_yaml if path.suffix.lower() in (".yaml", ".yml") else _parse_dotenv
        values = parse(_read(path), path)
        _check_names(values, known, path)
        environment.update(_unset(values, known, environment))


def _unset(
    values: Mapping[str, str], known: Collection[str], environment: Mapping[str, str]
) -> dict[str, str]:
    """Our variables that are not set yet. A stray file must not set PATH or HF_ENDPOINT."""
    return {
        name: value
        for name, value in values.items()
        if name in known and value and not any(map(environment.get, _synonyms(name)))
    }


def _synonyms(name: str) -> Sequence[str]:
    return next((pair for pair in BTCLI_VARIABLES.items() if name in pair), (name,))


def _check_names(values: Mapping[str, str], known: Collection[str], path: Path) -> None:
    for name, value in values.items():
        if name.startswith("SWARM_") and name not in known:
            close = get_close_matches(name, list(known), 1, 0.8)
            hint = f"did you mean {close[0]}?" if close else "docs/settings.md lists them"
            raise OperatorError(f"{path} sets {name[:60]!r}, which is no setting; {hint}")
        if "\0" in value:
            raise OperatorError(f"{path} is no text file; write it again as UTF-8")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise OperatorError(f"{path} is over {MAX_FILE_BYTES:,} bytes; is it the config file?")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise OperatorError(
            f"cannot read the settings in {path} ({error.strerror}); correct that, or --config"
        ) from None
    except UnicodeDecodeError:
        raise OperatorError(f"{path} is no text file; write it again as UTF-8") from None


def _parse_dotenv(text: str, path: Path) -> dict[str, str]:
    from dotenv.parser import parse_stream

    values = {}
    for line in parse_stream(io.StringIO(text)):
        # A `.env` may be another program's, in another dialect.
        is_ours = path != DOTENV or _OUR_LINE.search(line.original.string)
        if is_ours and (line.error or (line.key and line.value is None)):
            # No error quotes the file, which may hold secrets.
            raise OperatorError(f"{path}, line {line.original.line}: write it as NAME=value")
        if line.key and line.value is not None:
            values[line.key] = line.value
    return values


def _parse_yaml(text: str, path: Path) -> dict[str, str]:
    import yaml

    try:
        # This loader leaves every value as text: a hotkey named 007 is not the number 7.
        document = yaml.load(text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise OperatorError(f"{path}{where}: this is not YAML; write `flag: value`") from None
    if not isinstance(document, dict) or not all(isinstance(v, str) for v in document.values()):
        raise OperatorError(f"{path} must hold one `flag: value` a line, such as `role: miner`")
    return {_variable_of_key(key): value for key, value in document.items()}


def _variable_of_key(key: str) -> str:
    name = key.upper().replace("-", "_")
    is_variable = name in FLAGLESS_VARIABLES or name.startswith(("SWARM_", "BT_"))
    return name if is_variable else variable_of(key)
