import pytest
import torch

from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from protocol.training.model import head
from protocol.training.model.causal_lm import parse_config
from tests.protocol.training import tiny


def evaluator(family="llama", micro_batch=None):
    built = Evaluator(tiny.config(family), LocalConfig(device="cpu", micro_batch=micro_batch))
    built.load(tiny.weights(family))
    return built


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_figure_matches_plain_transformers(monkeypatch, family):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * tiny.VOCAB)
    (rows,) = tiny.pages(1, rows=8)
    pages, ours = [rows[:5], rows[5:]], evaluator(family, micro_batch=2)
    with torch.no_grad():
        logits = tiny.stock_model(family).eval()(input_ids=rows[:, :-1]).logits
    odds = torch.distributions.Categorical(logits=logits)
    losses = -odds.log_prob(rows[:, 1:])

    torch.testing.assert_close(ours.token_losses(rows), losses, rtol=1e-4, atol=1e-4)
    losses = losses.numpy()
    each_page = [ours.loss([page]) for page in pages]
    assert each_page == pytest.approx([losses[:5].mean(), losses[5:].mean()], 1e-5)
    metrics = ours.metrics(pages)
    assert metrics.loss == ours.loss(pages) == pytest.approx(losses.mean(), 1e-5)
    assert metrics.entropy == pytest.approx(odds.entropy().mean().item(), 1e-5)
    assert metrics.accuracy == pytest.approx((logits.argmax(-1) == rows[:, 1:]).numpy().mean())
    assert metrics.tokens == 8 * tiny.LENGTH


def test_dropout_is_off():
    config = parse_config(tiny.config("gpt2").to_dict() | {"resid_pdrop": 0.5})
    dropping = Evaluator(config, LocalConfig(device="cpu"))
    dropping.load(tiny.weights("gpt2"))
    assert dropping.loss(tiny.pages(1)) == evaluator("gpt2").loss(tiny.pages(1))


def test_evaluation_backs_off_when_memory_runs_out():
    def cramped(limit):
        def check(module, inputs):
            if len(inputs[0]) > limit:
                raise torch.OutOfMemoryError

        built = evaluator()
        built.network.model.get_input_embeddings().register_forward_pre_hook(check)
        return built

    assert cramped(2).loss(tiny.pages(1)) == pytest.approx(evaluator().loss(tiny.pages(1)))
    with pytest.raises(OperatorError, match="too little memory"):
        cramped(0).loss(tiny.pages(1))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt-neo", "windowed"])
def test_at_temperature_zero_the_likeliest_token_follows(family):
    ids, stock = [5, 6, 7], tiny.stock_model(family).eval()
    for _ in range(10):
        ids.append(int(stock(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    assert evaluator(family).generate(ids[:3], 10, temperature=0, seed=0) == ids[3:]


def test_a_sample_follows_its_seed_and_outruns_the_context():
    writer = evaluator("gpt2")
    first, again, other = (
        writer.generate([5] * 20, 30, temperature=1, seed=seed) for seed in (1, 1, 2)
    )
    assert len(first) == 30
    assert first == again != other


@pytest.mark.parametrize(("prompt", "temperature"), [([], 1), ([tiny.VOCAB], 1), ([1], -1)])
def test_a_senseless_request_for_text_is_refused(prompt, temperature):
    with pytest.raises(ValueError, match=r"prompt|temperature"):
        evaluator().generate(prompt, 1, temperature=temperature, seed=0)
