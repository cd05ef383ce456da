"""The ledger as the chain's runtime presents it: storage items, the metagraph, and calls."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from node.stores.ledger import FIELD_BYTES, MAX_FIELDS, Ledger, Receipt
from protocol.base.errors import NotFoundError, RefusedError
from protocol.base.interfaces import Written

SIGNING_PREFIX = b"swarm-node devnet extrinsic\n"
_RAO = 10**9
_U16_MAX = 0xFFFF

_U16 = Annotated[int, Field(ge=0, le=_U16_MAX)]


class _Info(BaseModel):
    fields: list[dict[str, str]]


class SetCommitment(BaseModel):
    function: Literal["Commitments.set_commitment"]
    netuid: int
    info: _Info


class SetWeights(BaseModel):
    function: Literal["SubtensorModule.set_mechanism_weights"]
    netuid: int
    dests: list[_U16]
    weights: list[_U16]
    version_key: int


class CommitWeights(BaseModel):
    function: Literal["SubtensorModule.commit_timelocked_mechanism_weights"]
    netuid: int


class Extrinsic(BaseModel):
    """What a hotkey signs. It names a recent block, so it is good on this chain and for a while."""

    version: Literal[1]
    hotkey: str
    born: str
    salt: str
    call: SetCommitment | SetWeights | CommitWeights = Field(discriminator="function")


class Runtime:
    def __init__(self, ledger: Ledger) -> None:
        self.weights_version = 0
        self._ledger = ledger

    def storage(self, item: str, keys: list[Any], block: int) -> Any:
        """The items that the client reads to set weights, and those that we read ourselves."""
        ledger, rules = self._ledger, self._ledger.rules
        ours = keys[:1] == [ledger.netuid]
        match item:
            case "Commitments.MaxSpace":
                return rules.commitment_quota
            case "Commitments.CommitmentOf":
                written = ledger.commitments(block).get(str(keys[-1])) if ours else None
                return _registration(written) if written else None
            case "SubtensorModule.NetworksAdded":
                return ours
            case "SubtensorModule.Uids":
                return ledger.uid_of(str(keys[-1])) if ours else None
            case "SubtensorModule.LastUpdate":
                return [ledger.weights_set_at(neuron.uid) for neuron in ledger.neurons(block)]
            case "SubtensorModule.ValidatorPermit":
                return [neuron.permit for neuron in ledger.neurons(block)]
        epoch, into_epoch = divmod(block, rules.tempo)
        settings = {
            "SubtensorModule.ActivityCutoffFactorMilli": math.ceil(
                1000 * rules.activity_cutoff / rules.tempo
            ),
            "SubtensorModule.BlocksSinceLastStep": into_epoch,
            "SubtensorModule.CommitRevealWeightsEnabled": rules.commit_reveal,
            "SubtensorModule.LastEpochBlock": block - into_epoch,
            "SubtensorModule.MaxWeightsLimit": _U16_MAX,
            "SubtensorModule.MinAllowedWeights": rules.min_allowed_weights,
            "SubtensorModule.PendingEpochAt": 0,
            "SubtensorModule.RevealPeriodEpochs": rules.reveal_period,
            "SubtensorModule.SubnetEpochConsensus": "Null" if rules.null_consensus else "Yuma",
            "SubtensorModule.SubnetEpochIndex": epoch,
            "SubtensorModule.Tempo": rules.tempo,
            "SubtensorModule.WeightsSetRateLimit": rules.weights_rate_limit,
        }
        if item not in settings:
            raise NotFoundError(f"the devnet does not keep {item}")
        return settings[item]

    def storage_batch(self, item: str, keys: list[Any], block: int) -> list[Any]:
        if not all(isinstance(each, list) and each for each in keys):
            raise RefusedError("a batch holds one list of keys for each value")
        return [self.storage(item, each, block) for each in keys]

    def api(self, item: str, keys: list[Any], block: int) -> dict[str, Any] | None:
        if item != "SubnetInfoRuntimeApi.get_metagraph":
            raise NotFoundError(f"the devnet does not answer {item}")
        if keys != [self._ledger.netuid]:
            return None
        rules, neurons = self._ledger.rules, self._ledger.neurons(block)
        return {
            "owner_hotkey": next((n.hotkey for n in neurons if n.owns_subnet), rules.owner),
            "tempo": rules.tempo,
            "immunity_period": rules.immunity_period,
            "weights_rate_limit": rules.weights_rate_limit,
            "weights_version": self.weights_version,
            "commit_reveal_weights_enabled": rules.commit_reveal,
            "commit_reveal_period": rules.reveal_period,
            "activity_cutoff": rules.activity_cutoff,
            "min_allowed_weights": rules.min_allowed_weights,
            "last_update": [neuron.last_update for neuron in neurons],
            "hotkeys": [neuron.hotkey for neuron in neurons],
            "block_at_registration": [neuron.registered_at for neuron in neurons],
            "total_stake": [round(neuron.stake * _RAO) for neuron in neurons],
            "validator_permit": [neuron.permit for neuron in neurons],
        }

    def dispatch(self, extrinsic: Extrinsic) -> Receipt:
        """Queue the call for the next block. One that no block could accept is refused at once."""
        ledger, hotkey, call = self._ledger, extrinsic.hotkey, extrinsic.call
        if call.netuid != ledger.netuid or ledger.uid_of(hotkey) is None:
            raise RefusedError(f"hotkey {hotkey} is not registered on subnet {call.netuid}")
        if isinstance(call, SetCommitment):
            return ledger.submit_commitment(hotkey, _raw_bytes(call.info.fields))
        if isinstance(call, CommitWeights):
            return ledger.submit_timelocked_weights(hotkey)
        if call.version_key < self.weights_version:
            raise RefusedError(f"the subnet requires weights version {self.weights_version}")
        if not len(call.weights) == len(call.dests) == len(set(call.dests)):
            raise RefusedError("each UID takes exactly one weight")
        return ledger.submit_weights(hotkey, dict(zip(call.dests, call.weights, strict=True)))


def _registration(written: Written) -> dict[str, Any]:
    data = written.data
    pieces = [data[at : at + FIELD_BYTES] for at in range(0, len(data), FIELD_BYTES)]
    fields = [{f"Raw{len(piece)}": "0x" + piece.hex()} for piece in pieces]
    return {"deposit": 0, "block": written.block, "info": {"fields": fields}}


def _raw_bytes(fields: list[dict[str, str]]) -> bytes:
    refusal = RefusedError(f"a commitment holds {MAX_FIELDS} raw fields of {FIELD_BYTES} bytes")
    if len(fields) > MAX_FIELDS:
        raise refusal
    data = b""
    for field in fields:
        try:
            ((kind, value),) = field.items()
            piece = bytes.fromhex(value.removeprefix("0x"))
        except ValueError:
            raise refusal from None
        if kind != f"Raw{len(piece)}" or len(piece) > FIELD_BYTES:
            raise refusal
        data += piece
    return data
