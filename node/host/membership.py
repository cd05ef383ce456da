"""What a member keeps in its home: its key, its token, and how to find and know the host."""

import json
import secrets
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import BaseModel, Field

from node.host import storage
from node.host.identity import Identity
from node.host.invitation import Invitation, hash_secret
from node.host.members import HOST_NAME, Member
from node.system.home import Home, write_secret
from node.system.settings import RoleName
from protocol.base.errors import OperatorError
from protocol.base.files import make_folder
from protocol.base.schema import Digest
from protocol.clients.wallet import Wallet, wallet_from_seed

OwnKey = Literal["owner", "validator"]


class Membership(BaseModel):
    version: Literal[1] = 1
    addresses: tuple[str, ...] = Field(min_length=1)
    fingerprint: Digest
    seed: Digest = Field(repr=False)
    token: Digest = Field(repr=False)
    mark_file: Path | None = Field(None, exclude=True)
    """One for each host, whichever of its invitations we use."""

    @property
    def wallet(self) -> Wallet:
        return wallet_from_seed(bytes.fromhex(self.seed))

    @classmethod
    def load(cls, home: Home, name: str) -> Self:
        if (membership := storage.load(cls, home.memberships / f"{name}.json")) is None:
            raise OperatorError(
                f"{home.memberships} has lost the key of this home's private run; restore it, or "
                "ask the host for a new invitation and give it with --join"
            )
        return membership._in_home(home)

    @classmethod
    def for_invitation(cls, home: Home, invitation: Invitation) -> Self:
        """Saves the new key before the host sees it, since an invitation admits no second key."""
        path = home.memberships / f"{invitation.id}.json"
        make_folder(home.memberships)
        with FileLock(home.memberships / "lock"):
            if (membership := storage.load(cls, path)) is None:
                membership = cls(
                    addresses=invitation.addresses,
                    fingerprint=invitation.fingerprint,
                    seed=secrets.token_hex(32),
                    token=secrets.token_hex(32),
                )
                storage.save(membership, path)
        return membership._in_home(home)

    @classmethod
    def of_host(cls, identity: Identity, key: OwnKey, address: str) -> Self:
        return cls(
            addresses=(address,),
            fingerprint=identity.fingerprint,
            seed=identity.derive(f"{key} seed").hex(),
            token=identity.derive(f"{key} token").hex(),
        )

    def _in_home(self, home: Home) -> Self:
        self.mark_file = home.memberships / f"{self.fingerprint[:16]}.mark"
        return self


def own_member(identity: Identity, key: OwnKey) -> Member:
    ours = Membership.of_host(identity, key, "")
    hotkey, token = ours.wallet.hotkey.ss58_address, hash_secret(ours.token)
    return Member(name=HOST_NAME, role=RoleName.VALIDATOR, hotkey=hotkey, token=token)


def make_default(home: Home, name: str) -> None:
    """From now on, commands in this home that name no run mean this one."""
    write_secret(home.private_file, json.dumps({"version": 1, "membership": name}).encode())
