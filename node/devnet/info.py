"""What a devnet says of itself, in `devnet.json` and at `/devnet`."""

from pydantic import BaseModel, Field

from protocol.base.schema import RepoId

FORMAT = 1
DEVNET_NETUID = 1
OWNER_USER = "devnet"


class DevnetInfo(BaseModel):
    id: str = Field(pattern="^[0-9a-f]{12}$")
    hub: str
    global_repo: RepoId | None

    @property
    def chain(self) -> str:
        return f"{self.hub}/chain"


def hub_user(hotkey: str) -> str:
    return f"peer-{hotkey[:12]}"


def hub_token(user: str) -> str:
    return f"devnet-{user}"
