"""The public Python API, which later releases keep compatible. docs/api.md is its manual.

Only the names in `__all__` are public. Every function blocks, and none needs an event loop or minds
one. A mistake raises `OperatorError`, and what may work later raises `UnavailableError`.
"""

from node.api.member import Member, join
from node.api.nodes import run_miner, run_validator
from node.api.reading import Round, RunReader, Verdict, open_run
from node.api.specs import Plan, check_spec, load_spec, plan, write_spec
from node.owner.planning.forecast import Forecast
from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.spec import RunSpec

__all__ = [
    "Forecast",
    "InvalidError",
    "Member",
    "OperatorError",
    "Plan",
    "Round",
    "RunReader",
    "RunSpec",
    "UnavailableError",
    "Verdict",
    "check_spec",
    "join",
    "load_spec",
    "open_run",
    "plan",
    "run_miner",
    "run_validator",
    "write_spec",
]
