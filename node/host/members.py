"""Who is invited, who has joined, and who was revoked.

The list is one file in the host's home. `node invite` and `node revoke` change it under a lock, and
the host reads it again whenever it has changed. So both work while the host is down, and no route
on the network can admit anybody.
"""

import os
import re
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel

from node.host import storage
from node.host.identity import Identity
from node.host.invitation import SECRET_BYTES, Invitation, hash_secret
from node.system.home import Home
from node.system.settings import RoleName
from protocol.base.errors import OperatorError, RefusedError
from protocol.base.schema import Digest, Ss58

HOST_NAME = "host"
MAX_MEMBERS = 255
"""With the host's own validator, as many as a subnet has UIDs."""
INVITATION_HOURS = 72.0
KEPT_RECORDS = 1024
"""Of those who were revoked or never came, so that they can be told why they are refused."""

_NAME = re.compile(r"[a-z0-9]([a-z0-9_-]{0,30}[a-z0-9])?")
_START_SECONDS = 5.0
_ASK_AGAIN = "ask the host for a new invitation"


class NoMemberError(RefusedError):
    """The caller is not, or no longer, a member. Asking again will not change that."""


class Member(BaseModel):
    name: str
    role: RoleName
    invitation: Digest | None = None
    """The hash of its secret, as `token` is of the token."""
    expires: float = 0.0
    hotkey: Ss58 | None = None
    token: Digest | None = None
    is_revoked: bool = False

    @property
    def state(self) -> Literal["invited", "expired", "joined", "revoked"]:
        if self.is_revoked:
            return "revoked"
        if self.hotkey:
            return "joined"
        return "invited" if time.time() < self.expires else "expired"

    @property
    def has_place(self) -> bool:
        return self.state in ("invited", "joined")


class _List(BaseModel):
    version: Literal[1] = 1
    members: list[Member] = []
    forgotten: int = 0
    """How many records were dropped."""


class Members:
    def __init__(self, home: Home, own: tuple[Member, ...] = ()) -> None:
        """`own` are the host's own keys, which are in no file."""
        self._path = home.host / "members.json"
        self._own = own
        self._read: tuple[object, _List] = (None, _List())

    def all(self) -> list[Member]:
        return [*self._own, *self._current().members]

    def guests(self) -> list[dict[str, Any]]:
        """The guests without their secrets. A name that was invited several times appears once."""
        last = {each.name: each for each in self._current().members}.values()
        return [
            {"name": e.name, "role": e.role, "state": e.state, "hotkey": e.hotkey} for e in last
        ]

    def changes(self) -> int:
        """Counts invitations, joins and revocations. It never falls, so a stale list has fewer."""
        listed = self._current()
        steps = (1 + bool(each.hotkey) + each.is_revoked for each in listed.members)
        return sum(steps) + 3 * listed.forgotten

    def joined(self) -> dict[str, Member]:
        return {each.hotkey: each for each in self.all() if each.hotkey and not each.is_revoked}

    def identify(self, token: str) -> Member:
        hashed = hash_secret(token)
        member = next((each for each in self.all() if each.token == hashed), None)
        if member is None:
            raise NoMemberError("this run is private, and you are no member; ask for an invitation")
        if member.is_revoked:
            raise NoMemberError(f"the membership of {member.name} was revoked; {_ASK_AGAIN}")
        return member

    def invite(self, name: str, role: RoleName, hours: float) -> str:
        """Returns the secret. An earlier invitation for that name, if it is unused, is void."""
        name, secret = check_name(name), secrets.token_hex(SECRET_BYTES)
        with self._changing() as members:
            if earlier := _find(members, name):
                if earlier.hotkey:
                    raise OperatorError(
                        f"{name} has joined already; choose another name for another machine, or "
                        f"first run `node revoke {name}`"
                    )
                earlier.is_revoked = True
            if sum(each.has_place for each in members) >= MAX_MEMBERS:
                raise OperatorError(f"a run has at most {MAX_MEMBERS} guests; revoke one first")
            expires = time.time() + 3600 * hours
            members.append(
                Member(name=name, role=role, invitation=hash_secret(secret), expires=expires)
            )
        return secret

    def revoke(self, name: str) -> Member:
        name = check_name(name)
        with self._lock():
            listed = self._load()
            if (member := _find(listed.members, name)) is None:
                raise OperatorError(f"{name} is no member, nor invited; `node members` lists them")
            member.is_revoked = True
            try:
                storage.save(listed, self._path)
            except OSError:
                self._revoke_in_place(listed.members.index(member))
        return member

    def keep_only(self, names: Collection[str]) -> None:
        """Revoke all other members, and every invitation."""
        with self._changing() as members:
            for each in members:
                each.is_revoked |= not (each.hotkey and each.name in names)

    def check_invitation(self, secret: str, hotkey: str, token: str) -> Member:
        """The key that used an invitation may show it again, in case our answer was lost."""
        hashed, members = hash_secret(secret), self.all()
        member = next((each for each in members if each.invitation == hashed), None)
        if member is None:
            raise NoMemberError(f"this host does not know that invitation; {_ASK_AGAIN}")
        if member.state in ("revoked", "expired"):
            ended = "was revoked" if member.is_revoked else "has expired"
            raise NoMemberError(f"the invitation for {member.name} {ended}; {_ASK_AGAIN}")
        if member.hotkey and (member.hotkey, member.token) != (hotkey, hash_secret(token)):
            raise NoMemberError(
                f"the invitation for {member.name} was already used, and admits one key only; run "
                f"the node in the home that first used it, or {_ASK_AGAIN}"
            )
        others = (each for each in members if each is not member)
        if any(each.hotkey == hotkey or each.token == hash_secret(token) for each in others):
            raise NoMemberError("that key has been a member before; join from a new home")
        return member

    def admit(self, secret: str, hotkey: str, token: str) -> None:
        self.check_invitation(secret, hotkey, token)  # so that a stranger never takes the lock
        with self._changing() as members:
            invitation = self.check_invitation(secret, hotkey, token).invitation
            member = next(each for each in members if each.invitation == invitation)
            member.hotkey, member.token = hotkey, hash_secret(token)

    @contextmanager
    def _changing(self) -> Iterator[list[Member]]:
        with self._lock():
            listed = self._load()
            yield (members := listed.members)
            for forgotten in [each for each in members if not each.has_place][:-KEPT_RECORDS]:
                members.remove(forgotten)
                listed.forgotten += 1
            storage.save(listed, self._path)

    def _revoke_in_place(self, place: int) -> None:
        """A full disk has no room for a new file, but lets five bytes of the old one change."""
        changed = max(time.time_ns(), self._path.stat().st_mtime_ns + 1)
        with self._path.open("r+b", buffering=0) as file:
            file.seek([*re.finditer(rb'"is_revoked":\s*', file.read())][place].end())
            file.write(b"true ")  # over "false"
            os.fsync(file.fileno())
        os.utime(self._path, ns=(changed, changed))  # or the host might not read it again

    def _lock(self) -> BaseFileLock:
        return FileLock(self._path.with_suffix(".lock"))

    def _current(self) -> _List:
        status = self._path.stat() if self._path.exists() else None
        stamp = status and (status.st_ino, status.st_size, status.st_mtime_ns)
        if stamp != self._read[0]:
            self._read = stamp, self._load()
        return self._read[1]

    def _load(self) -> _List:
        return storage.load(_List, self._path) or _List()


def invite(home: Home, name: str, role: RoleName, hours: float) -> Invitation:
    identity = find_host(home)
    secret = Members(home).invite(name, role, hours)
    return Invitation(identity.addresses, identity.fingerprint, secret)


def invite_missing(home: Home, names: Sequence[str], anew: bool) -> dict[str, Invitation]:
    """Those who have joined or were revoked get none. An invitation that may have been sent stays
    good, unless it is to be made `anew`."""
    states = {each["name"]: each["state"] for each in Members(home).guests()}
    wanted = (None, "expired", "invited") if anew else (None, "expired")
    missing = (name for name in names if states.get(name) in wanted)
    return {name: invite(home, name, RoleName.MINER, INVITATION_HOURS) for name in missing}


def find_host(home: Home) -> Identity:
    """Waits a moment, for the script that has only just started `node host`."""
    deadline = time.monotonic() + _START_SECONDS
    while (identity := Identity.find(home)) is None:
        if time.monotonic() > deadline:
            raise OperatorError(
                f"{home.root} hosts no run; start one with `node host`, or check --home"
            )
        time.sleep(0.05)
    return identity


def _find(members: list[Member], name: str) -> Member | None:
    return next((each for each in members if each.name == name and not each.is_revoked), None)


def check_name(name: str) -> str:
    """It also names the member's folder on the host, where case may not count."""
    name = name.strip().lower()
    if name == HOST_NAME:
        raise OperatorError(f"the name {HOST_NAME} is the host's own; choose another")
    if not _NAME.fullmatch(name):
        raise OperatorError(
            "a member's name is 1 to 32 of the letters a to z and digits, with _ or - between "
            "them; choose one such as ada or lab-2"
        )
    return name
