"""Each miner's account, as verdicts and audits change it."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal

from pydantic import Field

from protocol.base.interfaces import Neuron
from protocol.base.schema import Ss58, StrictModel
from protocol.messages import Account, Audit, Status, Verdict
from protocol.spec import RunSpec
from validator.history.vesting import GROWTH, Vesting

PAID_WHEN_FAILED = 0.5
"""For merged work, from a member that then fell silent or failed as a reducer."""


class History(StrictModel):
    version: Literal[2] = 2
    round: int = 0
    """The last sealed round that it has seen. Time stands still in a round with no seal."""
    miners: dict[Ss58, Account] = Field(default_factory=dict)

    def account_of(self, neuron: Neuron | Verdict) -> Account | None:
        """A hotkey that registers anew starts with nothing. One that was swapped in inherits."""
        same_uid = (account for account in self.miners.values() if account.uid == neuron.uid)
        account = self.miners.get(neuron.hotkey) or next(same_uid, None)
        return account if account and account.registered_at == neuron.registered_at else None

    def is_barred(self, neuron: Neuron | Verdict) -> bool:
        return bool((account := self.account_of(neuron)) and account.barred)

    def after_swaps(self, neurons: Iterable[Neuron]) -> "History":
        """With each account under the hotkey that holds it now."""
        moved = {each.hotkey: account for each in neurons if (account := self.account_of(each))}
        found = set(map(id, moved.values()))
        kept = {key: account for key, account in self.miners.items() if id(account) not in found}
        return self.model_copy(update={"miners": kept | moved})

    def after(
        self,
        spec: RunSpec,
        round: int,
        verdicts: Sequence[Verdict],
        due: Container[str] = (),
        lumps: Mapping[str, float] | None = None,
    ) -> "History":
        """With one more sealed round. A hotkey with no verdict has lost its UID: it is dropped.

        `due` are the miners whose replays have not ended. For `lumps`, see `Vesting.vouches`.
        """
        if round <= self.round:
            return self
        vesting, miners = Vesting.of(spec), {}
        for verdict in verdicts:
            account, has_delivered = self.account_of(verdict), verdict.tokens or verdict.rejected
            if account is None and not has_delivered:
                continue
            account = account or _opened(verdict)
            earned = 0.0 if account.barred else earnings(spec, verdict)
            vests = account.vesting / vesting.rounds
            stake = account.unvested - vests
            is_due = verdict.hotkey in due and bool(account.unvested)
            has_grown = is_due and earned > GROWTH * account.pace
            lump = (lumps or {}).get(verdict.hotkey, 0)
            must_wait = has_grown or account.held or not vesting.vouches(stake, earned, lump)
            waits = {round: earned} if earned and must_wait else {}
            waiting = {n: e for n, e in account.waiting.items() if round - n < 2 * vesting.rounds}
            changes = {
                "uid": verdict.uid,
                "waiting": waiting | waits,
                "unvested": stake if waits else stake + earned,
                "vested": account.vested + vests,
                "pace": earned if has_delivered and not is_due else account.pace,
                "barred": max(account.barred - 1, 0),
                "held": max(account.held - 1, 0),
            }
            miners[verdict.hotkey] = account.model_copy(update=changes)
        return History(round=round, miners=miners)

    def audited(self, spec: RunSpec, neuron: Neuron, audit: Audit) -> "History":
        """A failure with no score shows no false work, so it bars the miner and takes nothing."""
        vesting, account = Vesting.of(spec), self.account_of(neuron) or _opened(neuron)
        if not audit.passed:
            forfeit = {} if audit.score is None else {"waiting": {}, "unvested": 0.0, "held": 0}
            account = account.model_copy(update={"barred": vesting.rounds, **forfeit})
        elif not audit.lapsed:
            account = _freed(account, audit)
        elif not audit.credit:
            waiting = {n: e for n, e in account.waiting.items() if n != audit.round}
            account = account.model_copy(update={"waiting": waiting})
        elif audit.covers and account.unvested:
            account = account.model_copy(update={"held": vesting.rounds})
        history = self.after_swaps([neuron])
        return history.model_copy(update={"miners": history.miners | {neuron.hotkey: account}})


def earnings(spec: RunSpec, verdict: Verdict) -> float:
    tokens = verdict.tokens if verdict.earned is None else verdict.earned
    if verdict.status is not Status.SUCCESS:
        return tokens * PAID_WHEN_FAILED
    return tokens * (1 + spec.incentives.reducer_bonus * verdict.reduced)


def _opened(neuron: Neuron | Verdict) -> Account:
    return Account(uid=neuron.uid, registered_at=neuron.registered_at)


def _freed(account: Account, audit: Audit) -> Account:
    """A replay frees what it stands for: its own round, and then the oldest. It stands for the
    stake too, which vouched for the rounds that were not drawn."""
    waiting = dict(account.waiting)
    vouched = audit.covers * waiting.get(audit.round, account.pace)
    freed, spare = 0.0, vouched * audit.stands_in
    if audit.round in waiting:
        waiting[audit.round] -= (freed := vouched)
    for round in sorted(waiting):
        taken = min(waiting[round], spare)
        waiting[round] -= taken
        freed, spare = freed + taken, spare - taken
    changes = {
        "waiting": {round: each for round, each in waiting.items() if each},
        "unvested": (account.unvested + freed) * audit.credit,
        "held": 0,
    }
    return account.model_copy(update=changes)
