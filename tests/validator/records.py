"""Histories, made the way a validator makes them."""

from protocol.base.interfaces import Neuron
from protocol.messages import Audit, Status, Verdict
from protocol.spec import RunSpec
from validator.history import History

LETTERS = "abcdefghijkmnopq"


def key(uid):
    return (LETTERS[uid // 16] + LETTERS[uid % 16]).ljust(47, "z")


def neurons(count, registered_at=0):
    return [Neuron(uid, key(uid), registered_at, 0.0, False) for uid in range(count)]


def spec_with(**fields):
    return RunSpec(**{"version": 1, "name": "test", "model": {}} | fields)


def verdict(uid, status=Status.SUCCESS, registered_at=0, **fields):
    return Verdict(
        uid=uid, hotkey=key(uid), registered_at=registered_at, status=status, reason="", **fields
    )


def merged(uid, tokens=1000, **fields):
    return verdict(uid, merged=True, tokens=tokens, **fields)


def rejected(uid):
    return verdict(uid, Status.FAIL, rejected=True)


def absent(uid):
    return verdict(uid, Status.NOT_ALIVE)


def audit(uid, fit=0.7, expected=0.7, error=0.08, passed=True):
    return Audit(hotkey=key(uid), passed=passed, reason="", fit=fit, expected=expected, error=error)


def played(verdicts, audits=(), rounds=1, start=None):
    history = start or History()
    for _ in range(rounds):
        history = history.after(history.round + 1, verdicts, audits)
    return history
