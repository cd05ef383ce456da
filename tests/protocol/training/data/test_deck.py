import hashlib
import json
import struct
from collections import Counter

import numpy as np
import pytest

from protocol.training.data.deck import GROUP_SHARDS, Deck
from protocol.training.data.shards import Shard
from tests.protocol.training.data.test_pages import corpus_of, counting_manifest

WIDTH = 5


def deck_of(*rows, seed=7):
    shards = [
        Shard(f"train-{number}.bin", count * WIDTH + number % WIDTH, 0, "0" * 64)
        for number, count in enumerate(rows)
    ]
    return Deck(shards, WIDTH, seed)


@pytest.mark.parametrize("rows", [[1], [2], [3, 1], [800], [37, 5, 64] * 7])
@pytest.mark.parametrize("hands", [1, 2, 7, 64])
def test_the_hands_together_hold_every_row_once_an_epoch(rows, hands):
    deck, total = deck_of(*rows), sum(rows)
    turns = (divmod(turn, hands) for turn in range(3 * total))
    places = [deck.place(deck.position(hand, hands, index)) for index, hand in turns]
    every_row = {
        (f"train-{number}.bin", row * WIDTH)
        for number, count in enumerate(rows)
        for row in range(count)
    }
    for epoch in range(3):
        dealt = places[epoch * total : (epoch + 1) * total]
        assert {(shard.file, start) for shard, start in dealt} == every_row


def test_each_epoch_and_each_seed_shuffles_anew():
    def order(epoch, seed):
        deck = deck_of(2000, seed=seed)
        return [deck.place(2000 * epoch + position)[1] for position in range(2000)]

    first = order(0, 7)
    correlations = np.corrcoef([range(2000), first, np.roll(first, 1), order(1, 7), order(0, 8)])
    assert np.abs(correlations - np.eye(5)).max() < 0.08


def test_a_hand_of_a_large_corpus_reads_a_few_shards_evenly_and_knows_them_ahead():
    deck = deck_of(*[32_000] * 320)
    positions = [deck.position(9, 64, index) for index in range(4000)]
    used = Counter(deck.place(position)[0] for position in positions)
    assert set(used) == set(deck.shards_between(positions[0], positions[-1] + 1))
    assert len(used) == GROUP_SHARDS
    assert min(used.values()) > 400


def test_a_hand_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="hand 2 out of 2"):
        deck_of(10).position(2, 2, 0)


def test_dealt_pages_hold_each_token_of_the_corpus_once(tmp_path):
    corpus = corpus_of(tmp_path, counting_manifest(tmp_path, [30] * 10))
    pages = [corpus.dealt(hand, 4, number) for hand in range(4) for number in range(5)]
    assert {page.shape for page in pages} == {(3, 5)}
    assert sorted(np.concatenate(pages).flat) == list(range(300))


def test_a_corpus_smaller_than_a_page_fills_it_from_several_epochs(tmp_path):
    corpus = corpus_of(tmp_path, counting_manifest(tmp_path, [10]))
    assert sorted(corpus.dealt(0, 1, 0)[:2, 0].tolist()) == [0, 5]
    assert corpus.dealt(63, 64, 9).shape == (3, 5)


def test_the_order_follows_the_documented_formula():
    """Validators rebuild miners' pages, so a change here is a change of protocol."""

    def draw(size, *key):
        text = json.dumps(["swarm-node/pages/1", *key], separators=(",", ":"))
        return hashlib.shake_256(text.encode()).digest(8 * size)

    lots = struct.unpack("<9Q", draw(9, "order", 7, 1))
    second_group = sorted(range(9), key=lots.__getitem__)[4:]
    index = 50
    left, right = divmod(3, 8)
    while index >= 50:
        for number in range(6):
            text = draw(2, "rows", 7, 1, 1) + struct.pack("<BQ", number, right)
            left, right = right, (left + hashlib.shake_256(text).digest(8)[0]) % 8
        index = 8 * left + right
    shard, start = deck_of(*[10] * 9).place(90 + 40 + 3)
    assert (shard.file, start) == (f"train-{second_group[index // 10]}.bin", index % 10 * WIDTH)


def test_a_claims_pages_take_its_rows_in_turn_and_are_drawn_beyond_them(tmp_path):
    manifest = counting_manifest(tmp_path, [500])
    corpus, deck = corpus_of(tmp_path, manifest), Deck(manifest.train, WIDTH, 7)
    dealt = [deck.place(position) for position in (40, 41, 7, 8)]
    pages = [corpus.places("a", 1, "x", counter, ((40, 42), (7, 9))) for counter in range(3)]
    drawn = [corpus.places("a", 1, "x", counter) for counter in range(3)]
    assert pages == [dealt[:3], dealt[3:] + drawn[1][1:], drawn[2]]
