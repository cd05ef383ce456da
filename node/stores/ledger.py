"""One subnet's state, block by block, under those rules of the real chain that we depend on.

There is no clock and no network here: a server or a simulation decides when a block is made.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from hashlib import blake2b
from types import MappingProxyType
from typing import Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from node.stores.eviction import choose_evicted
from protocol.base.errors import NotFoundError, OperatorError, RefusedError
from protocol.base.interfaces import Neuron, SubnetRules, Written

KEPT_BLOCKS = 256
MAX_FIELDS = 3
FIELD_BYTES = 128
LEAST_CHARGE = 100

_T = TypeVar("_T")


@dataclass
class Receipt:
    """What became of an extrinsic: the next block sets either `block` or `error`."""

    block: int | None = None
    error: str | None = None

    @property
    def settled(self) -> bool:
        return self.block is not None or self.error is not None


@dataclass(frozen=True)
class _Holder(Neuron):
    """A UID's neuron, from its registration or from a later change."""

    changed_at: int = 0
    has_left: bool = False


@dataclass(frozen=True)
class _Write(Written):
    deleted: bool = False


class _State(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_bytes="hex", val_json_bytes="hex")

    version: Literal[1] = 1
    rules: SubnetRules
    netuid: int
    finality_lag: int
    max_uids: int
    seed: bytes
    head: int = 0
    owners: list[list[_Holder]] = []
    """Each UID's recent owners, oldest first."""
    writes: dict[str, list[_Write]] = {}
    """Each hotkey's recent commitments, oldest first."""
    spent: dict[str, tuple[int, int]] = {}
    """The epoch of each hotkey's last write, and the bytes that it was charged in that epoch."""
    weights: dict[int, dict[int, float]] = {}
    weights_set_at: dict[int, int] = {}


class Ledger:
    def __init__(
        self,
        rules: SubnetRules,
        *,
        netuid: int,
        finality_lag: int,
        max_uids: int = 256,
        seed: bytes,
    ) -> None:
        self.rules = rules
        self.netuid = netuid
        self.finality_lag = finality_lag
        self._state = _State(
            rules=rules, netuid=netuid, finality_lag=finality_lag, max_uids=max_uids, seed=seed
        )
        self._uids: dict[str, int] = {}
        self._pending: list[tuple[Callable[[], None], Receipt]] = []
        # Every peer asks about the same few blocks, so each view is built once.
        self._neurons: dict[int, Sequence[Neuron]] = {}
        self._commitments: dict[int, Mapping[str, Written]] = {}

    def dump(self) -> bytes:
        """All but the pending extrinsics, which a real node also forgets when it restarts."""
        return self._state.model_dump_json().encode()

    @classmethod
    def load(cls, dump: bytes) -> Self:
        try:
            state = _State.model_validate_json(dump)
        except ValidationError as error:
            raise OperatorError(
                "the devnet's saved chain is damaged or of another version; "
                "start a new devnet with another --home"
            ) from error
        ledger = cls(
            state.rules, netuid=state.netuid, finality_lag=state.finality_lag, seed=state.seed
        )
        ledger._state = state
        holders = (owners[-1] for owners in state.owners)
        ledger._uids = {each.hotkey: each.uid for each in holders if not each.has_left}
        return ledger

    @property
    def head(self) -> int:
        return self._state.head

    @property
    def finalized(self) -> int:
        return max(0, self.head - self.finality_lag)

    def advance(self, blocks: int = 1) -> None:
        for _ in range(blocks):
            self._state.head += 1
            self._neurons.pop(self.head - KEPT_BLOCKS, None)
            self._commitments.pop(self.head - KEPT_BLOCKS, None)
            pending, self._pending = self._pending, []
            for dispatch, receipt in pending:
                try:
                    dispatch()
                except RefusedError as error:
                    receipt.error = str(error)
                else:
                    receipt.block = self.head

    def skip(self, blocks: int) -> None:
        """Any number of empty blocks, at once."""
        self._state.head += blocks
        self._neurons, self._commitments = {}, {}

    def block_hash(self, block: int) -> str:
        if not 0 <= block <= self.head:
            raise NotFoundError(f"there is no block {block}; the head is {self.head}")
        return "0x" + blake2b(self._state.seed + block.to_bytes(8), digest_size=32).hexdigest()

    def block_of(self, block_hash: str) -> int:
        """The number of a block whose state is still kept."""
        for block in range(self.head, max(-1, self.head - KEPT_BLOCKS), -1):
            if self.block_hash(block) == block_hash:
                return block
        raise NotFoundError(f"that block is not among the last {KEPT_BLOCKS}")

    def neurons(self, block: int) -> Sequence[Neuron]:
        if block not in self._neurons:
            self._check_kept(block)
            found = (_as_of(owners, block, _changed_at) for owners in self._state.owners)
            self._neurons[block] = tuple(_as_neuron(h) for h in found if h and not h.has_left)
        return self._neurons[block]

    def commitments(self, block: int) -> Mapping[str, Written]:
        if block not in self._commitments:
            self._check_kept(block)
            self._commitments[block] = MappingProxyType(
                {
                    hotkey: Written(write.block, write.data)
                    for hotkey, writes in self._state.writes.items()
                    if (write := _as_of(writes, block, _written_at)) and not write.deleted
                }
            )
        return self._commitments[block]

    def uid_of(self, hotkey: str) -> int | None:
        return self._uids.get(hotkey)

    def weights(self) -> dict[int, dict[int, float]]:
        """Each validator's last weights, as shares of its total."""
        shares = {}
        for validator, row in self._state.weights.items():
            total = sum(row.values())
            shares[validator] = {uid: weight / total for uid, weight in row.items()}
        return shares

    def weights_set_at(self, uid: int) -> int:
        """The block of this UID's last weights or, with none, of its registration."""
        return self._state.weights_set_at.get(uid, 0)

    def register(
        self, hotkey: str, *, stake: float = 0.0, permit: bool = False, replace: int | None = None
    ) -> int:
        """Give the hotkey a UID in the head block, unless it has one."""
        if hotkey in self._uids:
            return self._uids[hotkey]
        owners = self._state.owners
        if replace is None and len(owners) < self._state.max_uids:
            uid = len(owners)
            owners.append([])
        else:
            uid = self._weakest() if replace is None else replace
            self._evict(uid)
        is_owner = hotkey == self.rules.owner
        self._hold(_Holder(uid, hotkey, self.head, stake, permit, self.head, is_owner))
        self._state.weights_set_at[uid] = self.head
        return uid

    def deregister(self, hotkey: str) -> None:
        """Leave its UID vacant from the head block on. Only a private run's host does this."""
        self._hold(replace(self._neuron(hotkey), has_left=True))
        self._forget(hotkey)

    def swap_hotkey(self, old: str, new: str) -> None:
        """The new hotkey keeps the UID, the block of registration and the subnet, if the old one
        owned it. The commitment is dropped, the worst that a runtime may do with it."""
        if new in self._uids:
            raise RefusedError(f"hotkey {new} is registered already")
        self._hold(replace(self._neuron(old), hotkey=new))
        self._forget(old)
        if old == self.rules.owner:
            self.set_owner(new)

    def set_owner(self, hotkey: str) -> None:
        """As by the owner's own call, or by a takeover. The hotkey need not be registered."""
        for each in {self.rules.owner, hotkey} & self._uids.keys():
            self._hold(replace(self._neuron(each), owns_subnet=each == hotkey))
        self.rules = self._state.rules = replace(self.rules, owner=hotkey)

    def submit_commitment(self, hotkey: str, data: bytes) -> Receipt:
        return self._submit(lambda: self._commit(hotkey, data))

    def submit_owners_commitment(self, data: bytes) -> Receipt:
        """A private run's owner needs no UID, which validators would judge round after round."""
        return self._submit(lambda: self._write(self.rules.owner, data))

    def submit_weights(self, hotkey: str, weights: Mapping[int, float]) -> Receipt:
        row = dict(weights)
        return self._submit(lambda: self._set_weights(hotkey, row))

    def submit_timelocked_weights(self, hotkey: str) -> Receipt:
        """They count against the rate limit and stay hidden: revealing takes the drand beacon."""
        return self._submit(lambda: self._set_weights(hotkey, None))

    def _submit(self, dispatch: Callable[[], None]) -> Receipt:
        receipt = Receipt()
        self._pending.append((dispatch, receipt))
        return receipt

    def _commit(self, hotkey: str, data: bytes) -> None:
        self._neuron(hotkey)
        self._write(hotkey, data)

    def _write(self, hotkey: str, data: bytes) -> None:
        if len(data) > MAX_FIELDS * FIELD_BYTES:
            raise RefusedError(f"a commitment holds {MAX_FIELDS} fields of {FIELD_BYTES} bytes")
        epoch = self.head // self.rules.tempo
        last_epoch, spent = self._state.spent.get(hotkey, (epoch, 0))
        spent = max(LEAST_CHARGE, len(data)) + (spent if last_epoch == epoch else 0)
        if spent > self.rules.commitment_quota:
            raise RefusedError(
                f"the commitment quota of {self.rules.commitment_quota} bytes is used up "
                f"until block {(epoch + 1) * self.rules.tempo}"
            )
        self._state.spent[hotkey] = (epoch, spent)
        writes = self._state.writes.setdefault(hotkey, [])
        self._record(writes, _Write(self.head, data), _written_at)

    def _set_weights(self, hotkey: str, row: dict[int, float] | None) -> None:
        neuron = self._neuron(hotkey)
        is_self_weight = row is not None and list(row) == [neuron.uid]
        if not (neuron.permit or is_self_weight):
            raise RefusedError(f"UID {neuron.uid} has no validator permit")
        if self.rules.commit_reveal != (row is None):
            raise RefusedError(f"commit-reveal is {'on' if self.rules.commit_reveal else 'off'}")
        last = self.weights_set_at(neuron.uid)
        if last and self.head < (allowed := last + self.rules.weights_rate_limit):
            raise RefusedError(f"the weights rate limit allows no more until block {allowed}")
        if row is not None:
            if not all(0 <= uid < len(self._state.owners) for uid in row):
                raise RefusedError("the weights name a UID that does not exist")
            if not any(row.values()) or not all(0 <= weight < math.inf for weight in row.values()):
                raise RefusedError("weights must be finite, not negative and not all zero")
            least = min(self.rules.min_allowed_weights, len(self._state.owners))
            if len(row) < least and not is_self_weight:
                raise RefusedError(f"the subnet requires weights for at least {least} UIDs")
            self._state.weights[neuron.uid] = {uid: row[uid] for uid in row if row[uid]}
        self._state.weights_set_at[neuron.uid] = self.head
        self._hold(replace(neuron, last_update=self.head))

    def _hold(self, holder: _Holder) -> None:
        self._record(
            self._state.owners[holder.uid], replace(holder, changed_at=self.head), _changed_at
        )
        self._uids[holder.hotkey] = holder.uid
        self._neurons.pop(self.head, None)

    def _neuron(self, hotkey: str) -> _Holder:
        if hotkey not in self._uids:
            raise RefusedError(f"hotkey {hotkey} is not registered on subnet {self.netuid}")
        return self._state.owners[self._uids[hotkey]][-1]

    def _weakest(self) -> int:
        if vacant := [owners[-1] for owners in self._state.owners if owners[-1].has_left]:
            return min(vacant, key=_changed_at).uid
        return choose_evicted(self.neurons(self.head), self.weights(), self.rules, self.head)

    def _evict(self, uid: int) -> None:
        if not 0 <= uid < len(self._state.owners):
            raise RefusedError(f"there is no UID {uid} to replace")
        if not (holder := self._state.owners[uid][-1]).has_left:
            self._forget(holder.hotkey)
        self._state.weights.pop(uid, None)
        for row in self._state.weights.values():
            row.pop(uid, None)

    def _forget(self, hotkey: str) -> None:
        del self._uids[hotkey]
        if writes := self._state.writes.get(hotkey):
            self._record(writes, _Write(self.head, b"", deleted=True), _written_at)
            self._commitments.pop(self.head, None)

    def _record(self, history: list[_T], entry: _T, since: Callable[[_T], int]) -> None:
        """Add to a history, and forget the entries that no kept block can see."""
        history.append(entry)
        while len(history) > 1 and since(history[1]) <= self.head - KEPT_BLOCKS:
            del history[0]

    def _check_kept(self, block: int) -> None:
        if not max(-1, self.head - KEPT_BLOCKS) < block <= self.head:
            raise NotFoundError(f"block {block} is not among the last {KEPT_BLOCKS}")


def _as_of(history: list[_T], block: int, since: Callable[[_T], int]) -> _T | None:
    for entry in reversed(history):
        if since(entry) <= block:
            return entry
    return None


def _as_neuron(holder: _Holder) -> Neuron:
    return Neuron(**{field.name: getattr(holder, field.name) for field in fields(Neuron)})


def _changed_at(holder: _Holder) -> int:
    return max(holder.registered_at, holder.changed_at)


def _written_at(written: Written) -> int:
    return written.block
