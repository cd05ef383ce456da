from torch import nn

from node.miner.own_model import OwnTrainer


def test_a_minute_without_steps_leaves_the_rounds_loss_known():
    trainer = OwnTrainer(nn.Linear(2, 2))
    idle = trainer.take_stats()
    trainer.note_step(3.0)
    assert (idle + trainer.take_stats()).loss == 3.0
