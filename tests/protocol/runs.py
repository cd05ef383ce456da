"""A launched run and its seals, as plain data."""

import hashlib

from bittensor import sp_core

from node.owner.spec_file import validate_spec
from protocol.base.signing import digest_of
from protocol.messages import Anchor, BlobRef, Member, Seal, sign
from protocol.messages.records import Mark
from protocol.run import Run
from protocol.spec.signed import dump_spec

RUN_ID = "1" * 64
BLOB = BlobRef(digest="3" * 64, length=10)


def key(name):
    """Ed25519, whose signatures are not random."""
    seed = hashlib.sha256(name.encode()).digest()
    return sp_core.Keypair.create_from_seed(seed, sp_core.CRYPTO_ED25519)


def address(name):
    return key(name).ss58_address


def spec_of(**changes):
    """Round 1's boundary is block 150; its slots are (150, 174] and (174, 194]."""
    spec = {
        "name": "test",
        "network": "local",
        "netuid": 1,
        "repo": "owner/test",
        "owner": address("owner"),
        "coordinators": [address("first"), address("second")],
        "start_block": 100,
        "blocks_per_round": 50,
        "deadlines": {"announce": 4, "collect": 4, "reduce": 8, "anchor": 4, "slot": 20},
        "model": {"model_type": "llama"},
        "data": {"manifest": "0" * 64},
    }
    return validate_spec(spec | changes, "the test's spec")


def run_of(signer="owner", **changes):
    text = dump_spec(spec_of(**changes))
    fields = {"round": 0, "block": 0, "previous": None, "pieces": ("4" * 64,)}
    seal = Seal(run=digest_of(text), hotkey=address(signer), **fields)
    return Run(text, sign(seal, key(signer)).blob)


def member(name):
    return Member(hotkey=address(name), manifest=BLOB, tokens=100, share=1.0, reduced=False)


def seal_of(names, **more):
    return Seal(
        run=RUN_ID,
        hotkey=address("first"),
        round=1,
        block=160,
        previous=Anchor(round=0, digest="0" * 64),
        roster=tuple(map(member, names)),
        turn=1,
        record=Mark(digest="5" * 64, hotkey=address("first"), number=9, syncs=8),
        pieces=("4" * 64,),
        **more,
    )
