"""What a run's owner decides about screening, audits and pay, and an audit as it is published."""

from pydantic import Field

from protocol.section import Reason, Section, Ss58

SPARSE_AUDIT_ROWS = 64
"""A sparse contribution shows less of its pages, so its audits need more rows than the default."""


class IncentiveSpec(Section):
    """A row is one sequence of a page. docs/incentives.md gives the formulas."""

    burn: float = Field(0.0, ge=0, le=1)
    """The share of the weights that goes to the owner's UID, which the chain burns."""
    reducer_bonus: float = Field(0.05, ge=0, le=0.25)
    """How much more a round's work earns when the miner also served as a reducer."""
    memory_rounds: int = Field(8, ge=2, le=16)
    """Pay is a moving average over about this many sealed rounds."""
    audits: int = Field(8, ge=0, le=256)
    """The most contributions that a validator audits in one round."""
    audit_rows: int = Field(32, ge=2, le=1024)
    """Rows of the miner's pages in one audit; as many again are the control."""
    check_rows: int = Field(16, ge=0, le=1024)
    """Fresh rows on which the screening tries the merged model; under 8, it tries nothing."""


class Audit(Section):
    """One validator's look at one contribution. Gains are in nats a token."""

    hotkey: Ss58
    passed: bool
    reason: Reason
    rows: int = Field(0, ge=0)
    """How many of the miner's rows were tried."""
    gain: float = 0.0
    """On control rows."""
    extra_gain: float = 0.0
    """On the miner's rows, beyond `gain`."""
    fit: float = Field(0.0, ge=-1, le=1)
    """1 if the miner's rows always gain more than control rows; 0 if they are like any others."""
    error: float = Field(1.0, gt=0)
    """The standard error of `fit`."""
    expected: float = Field(0.0, ge=0, le=1)
    """The fit that the claim calls for, going by other miners; 0 while that is unknown."""
