"""A very small model and a validator's screener and auditor for it."""

import math

import torch
from protocol.update.feedback import ErrorFeedback
from validator.auditing.mark_test import Auditor
from validator.measuring.inputs import Base, Contribution
from validator.screening.screener import Screener

from benchmarks.lab import CPU, Lab
from node.devnet.misbehaving.cheats import encode
from protocol.training.config import InnerConfig
from protocol.training.evaluator import Evaluator
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes
from protocol.training.trainer import Trainer
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule
from tests.validator.records import key, spec_with
from validator.history import History

TINY = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


class Bench:
    def __init__(self, model=TINY, update=None, inner=None, **incentives):
        inner = inner or InnerConfig(batch_size=4, sequence_length=16)
        self.spec = spec_with(inner=inner, update=update or {}, incentives=incentives)
        self.model = parse_config(model)
        self.shapes = shapes(self.model)
        self.rule = UpdateRule(self.spec.update, Layout(self.shapes, 2))
        self.corpus = Lab(inner, 0).corpus
        self.parts = (self.spec, self.rule, Evaluator(self.model, CPU), self.corpus)
        self.screener, self.auditor = Screener(*self.parts), Auditor(*self.parts)
        self.weights = fresh_weights(self.model, 0)
        self.pieces = [
            self.rule.first_piece(n, self.weights[self.rule.layout.span(n)])
            for n in range(self.rule.layout.parts)
        ]
        self.base = Base(0, self.pieces.__getitem__, None)
        self._generator = torch.Generator().manual_seed(0)

    def noise(self):
        """Of a norm near 1."""
        return torch.randn(len(self.weights), generator=self._generator) / math.sqrt(
            len(self.weights)
        )

    def contribution(self, uid, update, steps=10):
        payloads = update if isinstance(update, list) else encode(self.rule, update)
        return Contribution(key(uid), steps * self.spec.inner.page_tokens, payloads.__getitem__)

    def screen(self, updates, steps=None, history=None, skipped=0):
        steps = steps or [10] * len(updates)
        entries = [self.contribution(uid, each, steps[uid]) for uid, each in enumerate(updates)]
        round = self.base.round + 1 + skipped
        return self.screener.screen(round, self.base, entries, str(round), history or History())

    def seal(self, screening):
        self.pieces = [
            self.rule.step(n, p, screening.reduced[n]) for n, p in enumerate(self.pieces)
        ]
        self.weights = torch.cat([self.rule.open_piece(n, p)[0] for n, p in enumerate(self.pieces)])
        self.base = Base(
            self.base.round + 1, self.pieces.__getitem__, screening.reduced.__getitem__
        )


class Worker:
    """An honest miner, whose pages are seeded by the round's number."""

    def __init__(self, bench, uid):
        self.bench, self.hotkey = bench, key(uid)
        self.trainer = Trainer(bench.model, bench.spec.inner, CPU)
        self.feedback = ErrorFeedback(bench.rule)

    def work(self, steps):
        bench, local = self.bench, torch.empty_like(self.bench.weights)
        self.trainer.write_weights(bench.weights)
        self.feedback.ref.copy_(bench.weights)
        for page in range(steps):
            self.trainer.step(bench.corpus.page(self.hotkey, bench.base.round, "hash", page), 1)
        self.trainer.read_weights(local)
        return self.feedback.contribute(local)
