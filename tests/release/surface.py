"""What other programs can rely on, as lists of plain facts that two versions can compare.

`write.py` stores the release's facts in `surface.json`. A later version may add facts, and must
keep every stored one, except those that its tests list as gone.
"""

import inspect
import json
import pkgutil
import re
import urllib.request
from enum import EnumType
from urllib.error import HTTPError

from typer.main import get_group

from node.cli.main import app
from node.cli.reference import refresh

OURS = ("protocol.", "validator.", "node.")
PYTHON_NAMES = (
    "protocol.update.config.PRESETS",
    "protocol.update.config.UpdateConfig",
    "protocol.training.config.LocalConfig",
    "protocol.commitments.find_head",
    "validator.admission",
    "validator.seats.choose_seats",
    "validator.judging.judge",
    "validator.weights.shares",
)


def command_facts(command=None, name="node"):
    """Each command with its arguments, and its flags with their variables and choices."""
    command = command or get_group(app)
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for index, argument in enumerate(arguments):
        yield f"{name} ARGUMENT{index + 1}{'...' if argument.nargs == -1 else ''}"
    for option in (each for each in command.params if each not in arguments):
        variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or ()
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{name} {flag}{'' if option.is_flag else ' VALUE'}"
        flag = option.opts[0]
        if isinstance(choices := option.type_descriptor.annotation, EnumType):
            yield from (f"{name} {flag} {choice.value}" for choice in choices)
        yield from (f"{name} {flag} from ${variable}" for variable in variables)
    for child, each in getattr(command, "commands", {}).items():
        yield from command_facts(each, f"{name} {child}")


def reference_facts():
    """The variables that have no flag, the older flags and the exit codes."""
    for table, columns in (("variables", 1), ("older flags", 2), ("exit codes", 1)):
        rows = refresh(f"<!-- generated: {table} -->\n<!-- end -->").splitlines()[3:-1]
        for row in rows:
            cells = [cell.strip(" `") for cell in row.split("|")[1:]]
            yield f"{table}: {' is '.join(cells[:columns])}"


def python_facts():
    for name in PYTHON_NAMES:
        yield from _facts_of(name, pkgutil.resolve_name(name))


def _facts_of(name, thing):
    yield name
    if isinstance(thing, dict):
        yield from (f"{name}[{key!r}]" for key in thing)
    if callable(thing):
        yield from (f"{name}({call})" for call in _calls(thing))
    if inspect.ismodule(thing) or inspect.isclass(thing):
        for member, value in inspect.getmembers(thing, inspect.isfunction):
            if not member.startswith("_") and value.__module__.startswith(OURS):
                yield from _facts_of(f"{name}.{member}", value)


def _calls(function):
    """The shortest call, and one more for each optional parameter."""
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    required = [f"{each.name}=" for each in keywords if each.default is each.empty]
    least = sum(each.default is each.empty for each in positional)
    for count in range(least, len(positional) + 1):
        yield ", ".join([*(each.name for each in positional[:count]), *required])
    yield from (f"..., {each.name}=" for each in keywords)


def key_facts(value, path):
    """The path of every key in some JSON. Keys that are numbers, such as UIDs, count as one."""
    if isinstance(value, list):
        for item in value:
            yield from key_facts(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (below := f"{path}.{'N' if key.isdigit() else key}")
            yield from key_facts(item, below)


def http_facts(url, round, uid):
    """Of a running node: the routes that answer, their JSON keys, and the metrics' labels."""
    routes = ("/", "/healthz", "/readyz", "/metrics", "/status", "/api/now", "/api/rounds")
    for route in (*routes, "/api/rounds/{round}/{uid}"):
        try:
            with urllib.request.urlopen(url + route.format(round=round, uid=uid)) as answer:
                kind, body = answer.headers.get_content_type(), answer.read().decode()
        except HTTPError:
            continue
        yield f"GET {route} {kind}"
        if kind == "application/json":
            yield from key_facts(json.loads(body), f"{route} ")
        for metric, labels in re.findall(r"^(swarm_\w+)(\{.*\})? ", body, re.MULTILINE):
            yield f"metric {metric}"
            yield from (f"metric {metric} {label}" for label in re.findall(r'(\w+)="', labels))


def json_commands(folder, round, uid):
    """A command line for each thing that `--json` prints. The home's nodes must be running."""
    home = ("--home", folder / "home")
    return {
        "status": ("status", "--wallet-hotkey", "a", *home),
        "verify": ("verify", "--round", round, *home),
        "explain": ("explain", uid, "--round", round, *home),
        "doctor": ("doctor", "--wallet-hotkey", "a", "--device", "cpu", *home),
        "bench": ("bench", "--run", folder / "run.yaml", "--seconds", 0.01, *home),
        "eval": ("eval", folder / "model", "--data", folder / "data", "--max-tokens", 64, *home),
        "inspect-spec": ("inspect", folder / "init.yaml"),
        "inspect-model": ("inspect", folder / "model" / "config.json"),
    }


def run_node(swarm, *arguments):
    """The exit code and the output of `node ARGUMENTS`."""
    log = swarm.folder / "command.txt"
    log.unlink(missing_ok=True)
    process = swarm.forks.start("node", arguments, log, orders=str(log.with_suffix(".order")))
    swarm.wait(lambda: process.exit_code is not None, f"node {arguments[0]} to end")
    return process.exit_code, log.read_text()


def printed_json(swarm, *arguments):
    _, output = run_node(swarm, *arguments, "--json")
    lines = [line for line in output.splitlines() if line.startswith("{")]
    assert lines, output
    return json.loads(lines[0])


def start_devnet(swarm):
    # Or we would not wait for this devnet, and the first command could start one of its own.
    (swarm.home / "devnet.json").unlink(missing_ok=True)
    swarm.devnet.arguments = ["devnet", "--home", swarm.home, "--run", swarm.folder / "run.yaml"]
    swarm.devnet.process = swarm.fork(swarm.devnet)
    swarm.find_devnet()


def start_nodes(swarm):
    swarm.start(swarm.add("v", "validator"), swarm.add("a"), swarm.add("b"))
