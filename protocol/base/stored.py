"""Small JSON files that a node keeps for itself."""

import logging
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.base.schema import first_problem

log = logging.getLogger(__name__)

M = TypeVar("M", bound=BaseModel)


class _Versioned(BaseModel):
    version: int


def load(kind: type[M], path: Path) -> M | None:
    """Returns None if the file is missing. A corrupt file is reported and set aside."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        found = _Versioned.model_validate_json(data).version
        check_version(path, found, kind.model_fields["version"].default)
        return kind.model_validate_json(data)
    except ValidationError as error:
        set_aside(path, first_problem(error))
        return None


def save(value: BaseModel, path: Path, *, durable: bool = True) -> None:
    write_atomically(path, value.model_dump_json().encode(), durable=durable)


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise OperatorError(
            f"{path} was written by a newer swarm-node (format {found}); upgrade, "
            "or choose another --home"
        )


def set_aside(path: Path, problem: object) -> None:
    aside = path.with_name(f"{path.name}.corrupt")
    path.replace(aside)
    log.error(
        "%s is corrupt (%s); it is now %s, and we go on without it", path, problem, aside.name
    )
