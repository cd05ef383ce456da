import hashlib
import math
from dataclasses import replace

import pytest
import torch

from protocol.base.errors import InvalidError
from protocol.update.config import UpdateConfig
from protocol.update.layout import Layout
from protocol.update.packing import MAX_VALUE
from protocol.update.rule import UpdateRule, WeightedPayload
from tests.protocol.update.rules import NO_CAPS, error, noise, one_part

both_codecs = pytest.mark.parametrize("codec", ["dense", "sparse"])
SHAPES = {"a": (300, 250), "b": (77,), "c": (101, 700)}
CAPS = [1.1, 0.2, math.inf]
ROSTER = [(3.0, 1.0), (0.7, 0.31), (1024.0, 0.9), (500.0, 1.0)]
GOLDEN = {
    ("dense", 2, 4, 64): "25f3bee19b292441",
    ("dense", 1, 1, 64): "138a3b921a63a784",
    ("dense", 8, 2, 64): "5d942d2cc5b3bc04",
    ("dense", 16, 16, 64): "9fe3715729874c8b",
    ("sparse", 2, 4, 64): "0987abbce2e967a9",
    ("sparse", 1, 2, 256): "a0bb085842a2c43c",
    ("sparse", 4, 1, 1024): "aa421d0f365e7247",
    ("dense", 2, 4, 64, "version 2"): "22a6fd04be5bb16e",
    ("sparse", 1, 4, 160, "version 2"): "a2083fdc5813730f",
}


def shares_of(rule, index, round=0):
    size = rule.layout.length(index)
    return [
        WeightedPayload(rule.encode(index, noise(size, (round, index, member))), weight, clip)
        for member, (weight, clip) in enumerate(ROSTER)
    ]


def digest_of_two_rounds(codec, bits, result_bits, k, newer=None, device="cpu"):
    config = UpdateConfig(codec, bits, k, result_bits, outer_rate=0.8, outer_momentum=0.6)
    if newer:
        config = replace(config, mean="roster", result_norm=0.9, orthogonalise=True)
    rule, digest = UpdateRule(config, Layout(SHAPES, 2)), hashlib.sha256()
    for index in range(rule.layout.parts):
        piece = rule.first_piece(index, noise(rule.layout.length(index), index))
        for round in range(2):
            result = rule.reduce(index, iter(shares_of(rule, index, round)), CAPS, device)
            piece = rule.step(index, memoryview(piece), memoryview(result), device)
            digest.update(result + piece)
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", GOLDEN, ids=str)
def test_reduce_and_step_give_the_pinned_bytes_with_any_number_of_threads(case, threads):
    """A new digest here splits every running swarm: it needs a new format version."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert digest_of_two_rounds(*case) == GOLDEN[case]
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("case", GOLDEN, ids=str)
def test_cuda_gives_the_same_bytes_as_the_cpu(case):
    assert digest_of_two_rounds(*case, device="cuda") == digest_of_two_rounds(*case)


@both_codecs
def test_reduce_is_the_weighted_mean_of_plain_torch(codec):
    rule = UpdateRule(UpdateConfig(codec, k=512, result_bits=16), Layout(SHAPES, 2))
    caps = torch.tensor(CAPS).repeat_interleave(torch.tensor([75_000, 77, 70_700]))
    weights, clips = torch.tensor(ROSTER, dtype=torch.float64).T[:, :, None]
    for index in range(2):
        shares, cap = shares_of(rule, index), caps[rule.layout.span(index)]
        sent = torch.stack([rule.decode(index, share.payload) for share in shares])
        senders = weights * (sent != 0) if codec == "sparse" else weights
        mean = ((sent * clips).clamp(-cap, cap) * weights).sum(0) / senders.sum(0)
        reduced = rule.decode_result(index, rule.reduce(index, shares, CAPS))
        torch.testing.assert_close(reduced, mean.nan_to_num().float(), atol=1e-4, rtol=0)


@both_codecs
@pytest.mark.parametrize("momentum", [0.0, 0.6])
def test_steps_follow_torchs_nesterov_sgd(codec, momentum):
    rule = one_part(70_000, codec=codec, outer_rate=0.7, outer_momentum=momentum)
    weights = noise(70_000).requires_grad_()
    sgd = torch.optim.SGD([weights], lr=0.7, momentum=momentum, nesterov=momentum > 0)
    piece = rule.first_piece(0, weights)
    for round in range(3):
        result = rule.reduce(0, shares_of(rule, 0, round), NO_CAPS)
        piece = rule.step(0, piece, result)
        weights.grad = rule.decode_result(0, result)
        sgd.step()
    stepped, velocity = rule.open_piece(0, piece)
    torch.testing.assert_close(stepped, weights.detach())
    torch.testing.assert_close(velocity, sgd.state[weights].get("momentum_buffer"))
    assert rule.piece(0, stepped, velocity) == piece
    assert len(piece) == rule.piece_length(0)


@pytest.mark.parametrize(("members", "gigabytes"), [(8, 0.15), (32, 0.39), (256, 0.56)])
def test_a_sparse_result_grows_with_the_roster_but_never_beyond_a_dense_one(members, gigabytes):
    rule = one_part(32_768, codec="sparse", k=64, result_bits=4)
    shares = (WeightedPayload(rule.encode(0, noise(32_768, seed)), 1, 1) for seed in range(members))
    result = rule.reduce(0, shares, NO_CAPS)
    assert len(result) <= rule.config.max_result(32_768, members) <= rule.max_result(0)
    assert len(result) / 32_768 * 1.1 < gigabytes
    assert rule.decode_result(0, result).abs().mean() > 0.2


@both_codecs
def test_a_member_without_weight_changes_nothing(codec):
    rule = one_part(5000, codec=codec)
    first, second, *_ = shares_of(rule, 0)
    alone = rule.reduce(0, [first], NO_CAPS)
    assert rule.reduce(0, [first, second._replace(weight=0)], NO_CAPS) == alone
    assert not rule.decode_result(0, rule.reduce(0, [], NO_CAPS)).any()


@both_codecs
def test_the_largest_values_and_weights_still_give_a_valid_result(codec):
    rule, values = one_part(64, codec=codec), torch.full((64,), MAX_VALUE)
    shares = [WeightedPayload(rule.encode(0, values), 2.0**60 / 3, 1)] * 256
    assert error(rule.decode_result(0, rule.reduce(0, shares, NO_CAPS)), values) < 1e-4


@pytest.mark.parametrize(
    ("change", "caps", "reason"),
    [
        ({"weight": -1}, NO_CAPS, "merge weight"),
        ({"weight": math.inf}, NO_CAPS, "merge weight"),
        ({"clip": math.nan}, NO_CAPS, "clip factor"),
        ({"clip": 1.5}, NO_CAPS, "clip factor"),
        ({"payload": b"short"}, NO_CAPS, "wrong length"),
        ({}, [math.nan], "a cap is"),
        ({}, [-1.0], "a cap is"),
        ({}, [1.0, 1.0], "2 caps for 1 tensors"),
    ],
)
def test_a_bad_seal_is_refused(change, caps, reason):
    rule = one_part(100)
    with pytest.raises(InvalidError, match=reason):
        rule.reduce(0, [shares_of(rule, 0)[0]._replace(**change)], caps)


def test_a_piece_of_another_size_or_run_is_refused():
    rule = one_part(100, outer_momentum=0.5)
    for piece in (
        b"",
        rule.first_piece(0, noise(100))[:-1],
        one_part(101, outer_momentum=0.5).first_piece(0, noise(101)),
        one_part(200, outer_momentum=0).first_piece(0, noise(200)),
    ):
        with pytest.raises(InvalidError):
            rule.open_piece(0, piece)


def test_the_roster_mean_counts_what_a_member_left_out_as_zero():
    rule = one_part(9000, codec="sparse", result_bits=16, mean="roster")
    shares = shares_of(rule, 0)
    total = sum(rule.decode(0, payload) * weight * clip for payload, weight, clip in shares)
    reduced = rule.decode_result(0, rule.reduce(0, shares, NO_CAPS))
    assert error(reduced, total / sum(weight for weight, _ in ROSTER)) < 1e-3


@both_codecs
@pytest.mark.parametrize(
    ("seeds", "share"), [(range(1), 1), (range(8), 0.6), (range(64), 0.6), ([0] * 64, 1)]
)
def test_a_matrixs_result_keeps_its_length_on_any_roster_unless_members_agree(codec, seeds, share):
    config = UpdateConfig(codec, result_bits=16, mean="roster", result_norm=0.6)
    rule = UpdateRule(config, Layout({"matrix": (128, 64), "vector": (4096,)}, 1))
    payloads = [rule.encode(0, noise(12_288, seed)) for seed in seeds]
    sent = torch.stack([rule.decode(0, payload) for payload in payloads])
    result = rule.reduce(0, [WeightedPayload(payload, 2, 1) for payload in payloads], NO_CAPS * 2)
    matrix, vector = rule.decode_result(0, result).split(8192)
    mean_matrix, mean_vector = sent.mean(0).split(8192)
    wanted = mean_matrix / mean_matrix.norm() * share * sent[:, :8192].norm(dim=1).mean()
    assert error(matrix, wanted) < 0.01
    assert error(vector, mean_vector) < 0.001


def test_an_orthogonalised_step_is_as_long_as_the_plain_one_and_spares_vectors_and_momentum():
    layout = Layout({"matrix": (32, 256), "vector": (100,)}, 1)
    values = torch.cat(
        [(noise(8192).view(32, 256) / torch.arange(1, 33)[:, None]).flatten(), noise(100)]
    )

    def stepped(orthogonalise):
        rule = UpdateRule(
            UpdateConfig(bits=16, result_bits=16, orthogonalise=orthogonalise), layout
        )
        result = rule.reduce(0, [WeightedPayload(rule.encode(0, values), 1, 1)], NO_CAPS * 2)
        return rule.open_piece(0, rule.step(0, rule.first_piece(0, torch.zeros(8292)), result))

    (plain, plain_momentum), (even, momentum) = stepped(False), stepped(True)
    assert momentum.equal(plain_momentum) and even[8192:].equal(plain[8192:])
    assert float(even.norm()) == pytest.approx(float(plain.norm()), rel=1e-3)
    assert (
        torch.linalg.cond(even[:8192].view(32, 256))
        < 2
        < 20
        < torch.linalg.cond(plain[:8192].view(32, 256))
    )
