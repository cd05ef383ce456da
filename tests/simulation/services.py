"""The chain and the Hub, in memory, as each node sees them through its own faults."""

import asyncio
import hashlib
import math
from contextlib import suppress
from pathlib import Path

from protocol.base.errors import (
    ConflictError,
    InvalidError,
    NotFoundError,
    NotSentError,
    QuotaError,
    RefusedError,
    UnavailableError,
)
from protocol.clients.chain.heads import PATIENCE_BLOCKS
from protocol.commitments import Commitment

QUOTA_LAG_SECONDS = 36 * 3600
PATIENCE = 30
CONGESTION_BLOCKS = 22
"""Just enough to push an anchor out of its slot."""


class SimChain:
    """The devnet's own ledger, behind the `Chain` port."""

    def __init__(self, world, node):
        self.world, self.node, self.ledger = world, node, world.ledger
        self._polled = self._known = None
        self._hashes = {}

    async def _request(self, cost):
        """`cost` is what the real client spends on it in RPCs."""
        self.node.chain_requests += cost
        if self.node.has("chain hangs"):
            await asyncio.sleep(PATIENCE)
        if self.node.has("chain down", "chain hangs"):
            raise UnavailableError("the endpoint does not answer")

    def _finalized(self):
        return self.ledger.finalized - (12 if self.node.has("chain stale") else 0)

    async def rules(self):
        return self.ledger.rules

    async def finalized_block(self):
        self._polled, last = self._finalized(), self._polled
        await self._request(1 if self._polled == last else 2)
        return max(self._finalized(), 0)

    async def next_block(self):
        """The endpoint pushes blocks. After silence the real client subscribes again."""
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_BLOCKS * self.ledger.rules.block_seconds):
                await self.world.ticked.wait_for(lambda: self._finalized() != self._polled)
        is_pushed = self._finalized() - 1 == self._polled
        await self._request(0 if is_pushed else 2)
        self._polled = block = self._finalized()
        self._hashes[max(block, 0)] = self.ledger.block_hash(max(block, 0))
        if is_pushed and self._known == block - 1:
            self._known = block
        return max(block, 0)

    async def _read(self, cost, block, read):
        # The first read at a block asks for its hash and its runtime, unless they were pushed.
        cost += (block not in self._hashes) + 2 * (block != self._known)
        self._known = max(block, self._known or 0)
        await self._request(cost)
        if block > max(self._finalized(), 0):
            raise NotFoundError("the endpoint does not know that block")
        return read(block)

    async def block_hash(self, block):
        """The real client remembers the hashes of finalized blocks."""
        if block not in self._hashes:
            self._hashes[block] = await self._read(1, block, self.ledger.block_hash)
        return self._hashes[block]

    async def neurons(self, block):
        return await self._read(1, block, self.ledger.neurons)

    async def commitments(self, block, hotkeys):
        written = await self._read(1, block, self.ledger.commitments)
        return {hotkey: written[hotkey] for hotkey in hotkeys if hotkey in written}

    async def commit(self, data):
        await self._request(8)
        commitment = Commitment.parse(data, self.world.run)
        await self._submit(
            lambda: self.ledger.submit_commitment(self.node.address, data), commitment
        )

    async def set_weights(self, weights):
        await self._request(36)
        await self._submit(lambda: self.ledger.submit_weights(self.node.address, weights), None)

    async def _submit(self, send, commitment):
        """Like real extrinsics, these outlive their sender and keep the order of their nonces."""
        node, world = self.node, self.world
        anchoring = commitment is not None and commitment.anchor is not None
        if anchoring:
            world.event(node, "anchoring")
        if node.has("nonce taken"):
            node.faults["nonce taken"] -= 1
            raise NotSentError("the transaction is outdated")
        delay = CONGESTION_BLOCKS if node.has("chain congested") else 0
        node.last_due = max(node.last_due, self.ledger.head + delay)
        receipts = []
        world.mempool.append((node.last_due, lambda: receipts.append(send())))
        if node.has("chain loses replies"):
            raise UnavailableError("the connection broke before the receipt came")
        await world.ticked.wait_for(lambda: receipts and receipts[0].settled)
        if receipts[0].error:
            world.refused.append((node.name, receipts[0].error))
            raise RefusedError(receipts[0].error)


class Repo:
    """Counts as the real Hub does: a squashed file stays in the quota for 36 hours."""

    def __init__(self):
        self.commits = {"0": {}}
        self.parents = {"0": None}
        self.head = "0"
        self.tags = {}
        self.times = []
        """Of every write: commits, tags, deleted tags and squashes."""
        self.uploads = []
        """The time, path and size of each file that was sent."""
        self.quota = math.inf
        self.most_stored = self.most_large = 0
        self.large = set()
        self.counted_until = {}
        """By content."""

    def history(self, commit):
        while commit:
            yield commit
            commit = self.parents[commit]

    def write(self):
        self.times.append(_now())

    def add(self, parent, content):
        self.write()
        self.head = hashlib.sha1(f"{len(self.times)}".encode()).hexdigest()
        self.commits[self.head], self.parents[self.head] = content, parent

    def lacks(self, data):
        return self.counted_until.get(data) != math.inf

    def stored(self):
        return sum(len(data) for data, until in self.counted_until.items() if until > _now())

    def take(self, path, data):
        self.counted_until[data] = math.inf
        self.uploads.append((_now(), path, len(data)))
        if path.endswith((".bin", ".safetensors")) and not path.startswith("data/"):
            self.large.add(data)
            large = sum(len(each) for each in self.large if self.counted_until[each] > _now())
            self.most_large = max(self.most_large, large)
            self.most_stored = max(self.most_stored, self.stored())

    def collect_garbage(self):
        kept = {each for tip in (self.head, *self.tags.values()) for each in self.history(tip)}
        before = {data for files in self.commits.values() for data in files.values()}
        self.commits = {name: files for name, files in self.commits.items() if name in kept}
        for data in before.difference(*(files.values() for files in self.commits.values())):
            self.counted_until[data] = _now() + QUOTA_LAG_SECONDS


def _now():
    return asyncio.get_running_loop().time()


class SimHub:
    def __init__(self, world, node):
        self.world, self.node, self.repos = world, node, world.repos

    async def _request(self, cost=1):
        """`cost` is what the real client spends on it in calls."""
        node = self.node
        if node is None:
            return
        node.hub_requests += cost
        await asyncio.sleep(PATIENCE if node.has("hub hangs") else 0.2)
        if node.has("hub throttles"):
            raise UnavailableError("429", retry_after=90)
        if node.has("hub refuses"):
            raise RefusedError("403")
        if node.has("hub down", "hub hangs"):
            raise UnavailableError("503")

    def _repo(self, name):
        if name not in self.repos:
            raise NotFoundError(f"no repo {name}")
        return self.repos[name]

    def _files(self, repo, commit):
        if commit not in self._repo(repo).commits:
            raise NotFoundError(f"no commit {commit}")
        return self.repos[repo].commits[commit]

    async def whoami(self):
        return "sim"

    async def create(self, repo):
        await self._request()
        self.repos.setdefault(repo, Repo())

    async def resolve(self, repo, revision="main"):
        await self._request()
        found = self._repo(repo)
        if revision != "main":
            if revision not in found.tags:
                raise NotFoundError(f"no tag {revision}")
            return found.tags[revision]
        stale = self.node is not None and self.node.has("hub stale")
        return list(found.commits)[-3:][0] if stale else found.head

    async def files(self, repo, commit):
        await self._request()
        files = self._files(repo, commit)
        return {path: len(data) for path, data in files.items() if "/" not in path}

    async def read(self, repo, commit, path, limit):
        await self._request()
        data = self._files(repo, commit).get(path)
        if data is None:
            raise NotFoundError(f"no file {path}")
        if len(data) > limit:
            raise InvalidError(f"{path} is too long")
        if self.node is not None and self.node.has("hub lies") and data:
            return data[:-1] + bytes([data[-1] ^ 1])
        return data

    async def read_range(self, repo, commit, path, span):
        data = (await self.read(repo, commit, path, math.inf))[span.start : span.stop]
        return data[::-1] if self.node.has("hub lies") else data

    async def download(self, repo, commit, path, to, limit):
        data = await self.read(repo, commit, path, limit)
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_bytes(data)

    async def upload(self, repo, files):
        await self._request(2 + len(files))
        await self._send(self._repo(repo), files)

    async def _send(self, found, files):
        """Only files on disk stand for the large ones, which take time and need quota."""
        sent = {}
        for path, file in files.items():
            sent[path] = data = file.read_bytes() if isinstance(file, Path) else file
            if not found.lacks(data):
                continue
            if isinstance(file, Path):
                if found.stored() + len(data) > found.quota:
                    raise QuotaError("You have exceeded your public storage space")
                if self.node is not None:
                    await asyncio.sleep(len(data) / self.node.hub_bytes_a_second)
            found.take(path, data)
        return sent

    async def commit(self, repo, files, message, *, delete=(), parent=None):
        if self.node is not None and repo == self.world.run.repo:
            self.world.event(self.node, "publishing")
        await self._request(4)
        found = self._repo(repo)
        added = await self._send(found, files)
        if parent not in (None, found.head):
            raise ConflictError("412")
        old = found.commits[found.head]
        if (content := {k: v for k, v in old.items() if k not in delete} | added) != old:
            found.add(found.head, content)
        if self.node is not None and self.node.has("hub loses replies"):
            raise UnavailableError("it took too long")
        return found.head

    async def tag(self, repo, commit, name):
        await self._request()
        self._files(repo, commit)
        found = self.repos[repo]
        for _ in range(2 if name in found.tags else 1):  # one that exists is deleted first
            found.write()
        found.tags[name] = commit

    async def prune(self, repo, max_commits, writes):
        await self._request(4 + writes)
        found = self._repo(repo)
        if squashes := int(len(list(found.history(found.head))) > (max_commits or math.inf)):
            found.add(None, found.commits[found.head])
        history = set(found.history(found.head))
        doomed = [name for name, at in found.tags.items() if at not in history][: writes - squashes]
        for name in doomed:
            found.write()
            del found.tags[name]
        if squashes or doomed:
            found.collect_garbage()
        return squashes + len(doomed)
