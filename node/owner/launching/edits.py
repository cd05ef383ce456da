"""What an owner's edited spec amends, and what an amendment changes. An owner who is rescuing a run
must never believe in a change that was not made."""

import json
from typing import Any

from protocol.base.errors import OperatorError
from protocol.messages import Amendment
from protocol.run import Run
from protocol.spec import RunSpec

_FIXED = ("seed", "sharding", "model", "lora", "freeze", "base", "inner", "update", "roster")
_FITTED = ("blocks_per_round", "deadlines", "incentives", "publish", "lora", "freeze")
"""A launch may fill in or fit these, so a file that differs in them need not have been edited."""
_UPGRADED = ("update", "inner.optimizer", "inner.muon_momentum")
"""The same goes for these, which `node upgrade` chooses anew."""


def changes_from(run: Run, edited: RunSpec) -> tuple[dict[str, Any], list[str]]:
    """What the file amends, and its other keys that differ from the run's and are not taken."""
    ours = run.spec.model_dump()
    theirs = edited.model_dump(exclude_unset=True)
    rate = theirs.get("inner", {}).pop("learning_rate", None)
    seats = theirs.get("roster", {}).pop("seats", None)
    if "max_steps_per_round" in edited.model_fields_set:  # A null is not dumped.
        theirs["max_steps_per_round"] = edited.max_steps_per_round
    differing = _differing(ours, theirs, (*_FIXED, "max_steps_per_round", "epochs"))
    upgraded = [key for key in differing if run.spec.upgraded_from and key.startswith(_UPGRADED)]
    if fixed := [key for key in differing if key not in upgraded]:
        raise OperatorError(
            f"{', '.join(fixed)} cannot be amended; undo that edit, or launch another run and "
            "name it as --successor"
        )
    changes: dict[str, object] = {"schedule": edited.schedule}
    if rate != run.spec.inner.learning_rate or any(each.learning_rate for each in run.amendments):
        changes["learning_rate"] = rate
    if seats != run.spec.roster.seats:
        changes["seats"] = seats
    if edited.rounds != run.spec.rounds:
        changes["rounds"] = edited.rounds
    taken = {name: value for name, value in changes.items() if value is not None}
    return taken, [*upgraded, *_differing(ours, theirs, _FITTED)]


def describe_changes(run: Run, amendment: Amendment) -> list[str]:
    """One line for each value that it changes. Refuses an amendment that changes none."""
    number = amendment.from_round
    spec = run.spec_for(number)
    now = spec.model_dump(mode="json", include={"coordinators", "schedule"}) | {
        "rounds": run.budget,
        "learning_rate": run.peak_rate(number),
        "seats": spec.roster.seats,
        "min_version": run.min_version(number),
        "successor": run.successor,
    }
    lines = [
        f"{name}: {f'{_short(now[name])} -> ' if name in now else ''}{_short(value)}"
        for name, value in amendment.changes.items()
        if name not in now or _short(value) != _short(now[name])
    ]
    if not lines:
        raise OperatorError("that would change nothing: the run has those values already")
    return lines


def describe_effects(run: Run, amendment: Amendment) -> list[str]:
    """The consequences of an amendment that its values do not show."""
    number, lines = amendment.from_round, []
    for later in run.amendments:
        if later.from_round > number and (keys := later.changes.keys() & amendment.changes):
            lines.append(
                f"From round {later.from_round} an earlier amendment sets "
                f"{', '.join(sorted(keys))}; `node amend --withdraw {later.from_round}` undoes it."
            )
    if target := amendment.rollback:
        lines.append(f"Rounds {target.round + 1} to {number - 1} are void.")
        if run.has_ended:
            lines.append(f"None is left, so the run ends on the weights of round {target.round}.")
        elif run.last_round:
            lines.append(f"The run trains them again, to end with round {run.last_round}.")
    return lines


def _short(value: object) -> str:
    if isinstance(value, dict):
        value = {key: each for key, each in value.items() if each is not None}
    return json.dumps(value)


def _differing(ours: dict[str, Any], theirs: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    found = []
    for key in (key for key in keys if key in theirs):
        if isinstance(theirs[key], dict) and isinstance(ours.get(key), dict):
            inner = _differing(ours[key], theirs[key], tuple(theirs[key]))
            found += [f"{key}.{name}" for name in inner]
        elif theirs[key] != ours.get(key):
            found.append(key)
    return found
