import pytest
import torch
from torch.nn import functional

from protocol.training.config import LocalConfig
from protocol.training.data.batch import Batch
from protocol.training.data.shards import FIRST, UNTRAINED
from protocol.training.evaluator import Evaluator
from protocol.training.model.network import Network
from tests.protocol.training import tiny


def one_by_one(model, examples):
    """Plain transformers' loss of each trained token, with each example on its own."""
    return torch.cat(
        [
            functional.cross_entropy(
                model(input_ids=ids[None]).logits[0, prompt - 1 : -1],
                ids[prompt:],
                reduction="none",
            )
            for ids, prompt in examples
        ]
    )


def test_a_row_is_taken_apart_by_its_flags():
    start = FIRST | UNTRAINED
    batch = Batch.of(torch.tensor([[5 | start, 6 | UNTRAINED, 7, 8 | FIRST, 9, UNTRAINED]]))
    assert batch.inputs.tolist() == [[5, 6, 7, 8, 9]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1]]
    assert (batch.trained.tolist(), batch.targets.tolist()) == ([1, 3], [7, 9])
    text = Batch.of(torch.tensor([[5, 6, 7]]))
    assert (text.trained, text.positions, text.targets.tolist()) == (None, None, [6, 7])


@pytest.mark.parametrize("family", ["llama", "gpt2", "capped", "windowed", "experts"])
def test_a_packed_page_has_the_losses_of_its_examples_one_by_one(family):
    page, examples = tiny.packed()
    with torch.no_grad():
        expected = one_by_one(tiny.stock_model(family).eval(), examples)
    evaluator = Evaluator(tiny.config(family), LocalConfig("cpu", micro_batch=2))
    evaluator.load(tiny.weights(family))
    losses = evaluator.token_losses(page)
    assert losses.shape == (5, tiny.LENGTH)
    torch.testing.assert_close(losses[losses != 0], expected, rtol=1e-4, atol=1e-4)
    metrics = evaluator.metrics([page[:1], page[1:]])
    assert metrics.loss == pytest.approx(expected.mean().item(), 1e-5)
    assert metrics.tokens == len(expected)


@pytest.mark.parametrize("micro_batch", [1, 5])
def test_every_trained_token_weighs_the_same_in_a_step(micro_batch):
    (page, examples), model = tiny.packed(), tiny.stock_model()
    loss = one_by_one(model, examples).mean()
    loss.backward()
    norm = torch.cat([value.grad.flatten() for value in model.parameters()]).norm()
    trainer = tiny.trainer(micro_batch=micro_batch)
    trainer.step(page, 1.0)
    stats = trainer.take_stats()
    assert (stats.loss, stats.grad_norm) == pytest.approx((loss.item(), norm.item()), 1e-4)


def test_rows_with_nothing_to_train_have_no_loss():
    loss = Network(tiny.stock_model())(Batch.of(torch.full((1, 5), UNTRAINED)))
    loss.backward()
    assert loss == 0
