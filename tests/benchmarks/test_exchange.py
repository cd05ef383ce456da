import torch

from benchmarks.exchange import Progress
from protocol.update.layout import Span


def test_progress_made_during_a_sync_is_kept_and_sent_once():
    weights = {"b": torch.tensor([0.0]), "a": torch.tensor([10.0])}
    progress = Progress(weights)
    weights["a"] -= 1
    weights["b"] -= 4
    assert progress.send(Span(0, 1)).tolist() == [1]
    weights["a"] -= 2
    progress.apply(Span(0, 1), torch.tensor([7.0]))
    assert weights == {"a": 5, "b": -4}
    assert progress.send(Span(0, 2)).tolist() == [2, 4]
