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
    return RunSpec(**{"name": "test", "model": {}} | fields)


SPEC = spec_with()


def verdict(uid, status=Status.SUCCESS, registered_at=0, **fields):
    fields = {"hotkey": key(uid), "reason": "", "code": "unknown"} | fields
    return Verdict(uid=uid, registered_at=registered_at, status=status, **fields)


def merged(uid, tokens=1000, **fields):
    return verdict(uid, merged=True, tokens=tokens, **fields)


def rejected(uid):
    return verdict(uid, Status.FAIL, rejected=True)


def absent(uid):
    return verdict(uid, Status.NOT_ALIVE)


def audit(uid, passed=True, **fields):
    fields = {"score": 1.0 if passed else 0.5} | fields
    return Audit(hotkey=key(uid), passed=passed, reason="", **fields)


def played(verdicts, audits=(), rounds=1, start=None, spec=SPEC):
    """Each round's audits end within that round."""
    history = start or History()
    for _ in range(rounds):
        history = history.after(spec, history.round + 1, verdicts)
        for each in audits:
            neuron = next(one for one in verdicts if one.hotkey == each.hotkey)
            history = history.audited(
                spec, neuron, each.model_copy(update={"round": history.round})
            )
    return history
