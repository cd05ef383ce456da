"""The run spec: the model, data and rules that a run's owner signs and every peer must agree on.

`run_spec` holds its fields, `deadlines` those that divide a round, and `signed` its bytes.
"""

from protocol.spec.deadlines import Deadlines, fit_deadlines
from protocol.spec.run_spec import (
    LATEST_VERSION,
    MAX_COORDINATORS,
    MAX_SEATS,
    IncentiveSpec,
    PublishSpec,
    RunSpec,
)

__all__ = [
    "LATEST_VERSION",
    "MAX_COORDINATORS",
    "MAX_SEATS",
    "Deadlines",
    "IncentiveSpec",
    "PublishSpec",
    "RunSpec",
    "fit_deadlines",
]
