import pytest
import torch

from node.devnet.demo.peers import CHEATERS, choose_peers
from node.devnet.misbehaving.cheats import CHEATS, Seen


def test_the_demo_offers_every_cheat():
    assert set(CHEATERS) == set(CHEATS)


def test_a_twin_is_two_peers():
    twins = [player.name for player in choose_peers(1, "twin,twin") if player.kind == "twin"]
    assert twins == ["twin", "twin-sibling", "twin-2", "twin-2-sibling"]


@pytest.mark.parametrize(("kind", "pages"), [("lazy", 10), ("boast", 50), ("noise", 0)])
def test_the_pages_really_trained_on(kind, pages):
    assert sum(map(CHEATS[kind].takes, range(100))) == pages


def test_on_off_is_honest_in_every_other_round():
    assert [CHEATS["on-off"].in_round(round).effort for round in (1, 2, 3)] == [1, 0.1, 1]


@pytest.mark.parametrize("kind", ["noise", "spike", "copy", "echo", "padded"])
def test_a_forgery_has_the_usual_norm_so_that_its_size_gives_nothing_away(kind):
    generator = torch.Generator().manual_seed(0)
    own, result, stolen = torch.randn(3, 4000, generator=generator)
    sent = CHEATS[kind].sent(Seen(own, 7.0, generator, result, stolen))
    assert float(sent.norm()) == pytest.approx(7)
