"""Whether a validator would accept this card's receipts: one step, against a CPU's float32."""

from dataclasses import replace

import torch
from transformers import PretrainedConfig

from node.app.checks.findings import Finding, fail, ok, warn
from node.tools.bench import fresh_model
from protocol.base.errors import OperatorError
from protocol.spec import RunSpec
from protocol.training import receipts
from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from protocol.training.trainer import Trainer

TOKENS = 256
SALT = "doctor"


def check_receipts(spec: RunSpec, local: LocalConfig) -> Finding:
    try:
        with fresh_model(spec) as (config, weights):
            return judge_card(spec, _cosine(spec, local, config, weights))
    except OperatorError as error:
        return warn("receipts", f"not checked, since {error}")


def judge_card(spec: RunSpec, cosine: float) -> Finding:
    facts = f"this card's match a CPU's at a cosine of {cosine:.2f}"
    if cosine < spec.incentives.receipt_cosine:
        cure = "turn --compile off, update the driver, or rent another card"
        return fail("receipts", f"{facts}, so validators would not accept them; {cure}")
    return ok("receipts", facts)


def _cosine(
    spec: RunSpec, local: LocalConfig, config: PretrainedConfig, weights: torch.Tensor
) -> float:
    tokens = min(spec.inner.sequence_length, TOKENS)
    seeded = torch.Generator().manual_seed(0)
    page = torch.randint(config.get_text_config().vocab_size, (1, tokens + 1), generator=seeded)
    trainer = Trainer(config, replace(spec.inner, batch_size=1, sequence_length=tokens), local)
    try:
        trainer.write_weights(weights)
        made = trainer.step(page, 0.0, SALT)
    finally:
        trainer.close()
    assert made is not None
    evaluator = Evaluator(config, LocalConfig(device="cpu"))
    evaluator.load(weights)
    pairs = zip(
        receipts.unpack(made.cpu().numpy().tobytes()),
        evaluator.sketches(page[0], [SALT]),
        strict=True,
    )
    return min(
        float(receipts.cosines(signs.flatten()[: ours.numel()], ours.flatten()))
        for signs, ours in pairs
        if ours.numel()
    )
