"""The files that hold a private run's secrets. Unlike a node's state, none can be made again, so a
damaged one is never set aside."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from node.system.home import write_secret
from protocol.base.errors import OperatorError
from protocol.base.schema import first_problem

M = TypeVar("M", bound=BaseModel)


def load(kind: type[M], path: Path) -> M | None:
    """None if the file is missing."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise OperatorError(
            f"{path} is damaged, or a newer swarm-node wrote it ({first_problem(error)}); restore "
            "it from a backup, upgrade, or choose another --home"
        ) from None


def save(value: BaseModel, path: Path) -> None:
    write_secret(path, value.model_dump_json(indent=2).encode())
