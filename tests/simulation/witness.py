"""Listens in on every peer, for the invariants. Nothing that a peer does is changed."""

from collections import Counter, defaultdict

import torch

from protocol.base.signing import digest_of
from protocol.messages import parts as wire
from protocol.messages.records import Record
from protocol.update.layout import Span
from tests.simulation.virtual import PROCESS
from validator.sealing.harm import HarmCheck


class Witness:
    def __init__(self, world):
        self.weights = defaultdict(dict)
        """By record, and by the digest of the state after it: a node that held that."""
        self.records = {}
        """By digest, all that were signed."""
        self.rosters = {}
        self.contributions = defaultdict(list)
        """By plan, part and node."""
        self.results = defaultdict(list)
        """By plan and part."""
        self.served = set()
        """Who was given a contribution, to which plan and part."""
        self.drifts = []
        self.resets = []
        """The nodes that gave up unmerged work, each with the block."""
        self.falsified = set()
        """The rounds in which a coordinator found that liars had reduced most."""
        self.rule = None
        self._world = world
        self._written = Counter()

    def patches(self):
        """For `mock.patch.object`."""
        contribution, result = wire.sign_contribution, wire.sign_result
        check = HarmCheck.is_falsified

        def sign_contribution(signer, where, *rest):
            signed, process = contribution(signer, where, *rest), PROCESS.get()
            if process:
                self.contributions[where.plan, where.part, process.node].append(signed)
                process.sent[where.plan] = signed.at
                self._world.trigger(process.node, "sending")
            return signed

        def sign_result(signer, where, *rest):
            signed, process = result(signer, where, *rest), PROCESS.get()
            if process:
                self.results[where.plan, where.part].append(signed)
                self._world.trigger(process.node, "reducing")
            return signed

        def is_falsified(*args):
            if found := check(*args):
                self.falsified.add(self._world.run.round_at(self._world.block))
            return found

        return (
            (wire, "sign_contribution", sign_contribution),
            (wire, "sign_result", sign_result),
            (HarmCheck, "is_falsified", is_falsified),
        )

    def watch(self, node, peer):
        log, world, self.rule = peer.log, self._world, peer.rule
        set_entries, sign, know = log._set_entries, peer.signer.sign, peer.follower.know

        def setting_entries(entries):
            set_entries(entries)
            if log.base:
                state = log.weights.piece(peer.rule.layout.whole)
                self.weights[log.tip.digest].setdefault(digest_of(state), node)

        def signing(message):
            signed = sign(message)
            if isinstance(message, Record):
                self.records[signed.ref.digest] = signed
                self._written[key := (node, world.run.round_at(world.block))] += 1
                world.trigger(node, f"record {self._written[key]}")
            return signed

        def knowing(roster):
            self.rosters[digest := know(roster)] = roster
            return digest

        log._set_entries, peer.signer.sign, peer.follower.know = setting_entries, signing, knowing


class WorkAccount:
    """An honest miner's unmerged work, counted apart from the code under test: what its steps have
    moved its weights by, less the steps that the records show merged."""

    def __init__(self, process, contributor):
        self._process, self._log, self._work = process, process.peer.log, contributor.inner_loop
        self._trainer, self._weights = contributor.inner_loop.trainer, contributor.weights
        self._whole = Span(0, process.peer.rule.layout.size)
        self._totals = [torch.zeros(self._whole.size)] * (self._work.steps + 1)
        """After each step."""
        self._merged, self._reset_at, self._checked = self._totals[0].clone(), None, None
        step, note, on_entry = self._trainer.step, self._work.note, self._weights.on_entry

        def stepping(*args):
            before = self._read()
            step(*args)
            self._totals.append(self._totals[-1] + before - self._read())

        def noting(event):
            note(event)
            if event.kind == "reset":
                if not torch.equal(self._merged, self._totals[-1]):
                    process.world.witness.resets.append((process.node, process.world.block))
                self._merged, self._reset_at = self._totals[-1].clone(), len(self._totals) - 1

        def entering(entry, *rest):
            on_entry(entry, *rest)
            done = entry.record.message.done
            if done and (at := process.sent.get(done.id, 0)) > (self._reset_at or 0):
                for span in entry.merged(process.node.address):
                    self._merged[span.slice] = self._totals[at][span.slice]

        def loading(mark, move):
            """Where a miner keeps its work through a jump, it gives up what open syncs had."""
            process.sent.clear()
            for fragment in self._weights._fragments:
                if fragment.lent and fragment.lent.values is not None:
                    span = fragment.span.slice
                    self._merged[span] = self._totals[fragment.lent.at][span]
                    process.world.witness.resets.append((process.node, process.world.block))
            on_load(mark, move)

        on_load, self._weights.on_load = self._weights.on_load, loading
        self._trainer.step, self._work.note, self._weights.on_entry = stepping, noting, entering

    def check(self):
        """After the miner has tended its weights."""
        log, now = self._log, (self._log.entries, len(self._totals))
        is_new = not self._checked or now[0] is not self._checked[0] or now[1] != self._checked[1]
        if is_new and log.base and self._reset_at is not None and not self._weights.is_detached:
            self._checked, unmerged = now, self._totals[-1] - self._merged
            error = float((log.weights.public(self._whole) - unmerged - self._read()).abs().max())
            # A step is 6e-4. Weights that a liar has made huge are rounded more coarsely.
            if error > max(1e-5, 1e-6 * float(self._read().abs().max())):
                world = self._process.world
                world.witness.drifts.append((self._process.node.name, world.block, error))

    def _read(self):
        self._trainer.read_weights(weights := torch.empty(self._whole.size))
        return weights
