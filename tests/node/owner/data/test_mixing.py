import pytest

from node.owner.data.folder import read_manifest
from protocol.base.errors import OperatorError
from tests.node.owner.data import chatty
from tests.node.owner.data.chatty import node_data


def sources(folder, *counts):
    """Files of numbered documents, which begin with a, b and so on."""
    return [
        chatty.write(
            folder / f"{letter}.jsonl", [{"text": f"{letter}{n:06}"} for n in range(count)]
        )
        for letter, count in zip("abc", counts, strict=False)
    ]


def documents(out, shards):
    return [(out / shard.file).read_text().split() for shard in shards]


def test_every_shard_has_each_sources_share(tmp_path):
    out = tmp_path / "out"
    arguments = ["prepare", *sources(tmp_path, 4000, 300), "--out", out, "--weights", "3,1"]
    said = node_data(*arguments, "--shard-tokens", 4096)
    manifest = read_manifest(out)
    train = documents(out, manifest.train)
    assert len(train) == 8
    for shard in train:
        assert sum(each[0] == "a" for each in shard) / len(shard) == pytest.approx(0.75, abs=0.03)
    assert train[0] != sorted(train[0], key=lambda each: each[1:])
    everything = [each for shard in train for each in shard]
    for source, read in zip(manifest.sources, (3800, 285), strict=True):
        own = [each for each in everything if each[0] == source.name]
        (held_out,) = documents(out, manifest.held_out_of(source))
        assert source.tokens == 8 * len(own)
        assert source.epochs == pytest.approx(len(own) / read, rel=0.01)
        assert len(set(own)) == min(len(own), read)
        assert {each[0] for each in held_out} == {source.name} and not set(held_out) & set(own)
        assert f"{source.name} {source.tokens:,} train tokens" in said
    assert not (out / ".sources").exists()
    node_data(*arguments, "--shard-tokens", 4096)
    assert read_manifest(out) == manifest
    with pytest.raises(OperatorError, match="--overwrite"):
        node_data(*arguments[:-1], "1,1", "--shard-tokens", 4096)


def test_large_sources_without_weights_are_mixed_by_size_and_kept_whole(tmp_path):
    out = tmp_path / "out"
    node_data("prepare", *sources(tmp_path, 4000, 4000), "--out", out, "--shard-tokens", 2**14)
    manifest = read_manifest(out)
    assert manifest.version == 1
    assert all(
        {each[0] for each in shard} == {"a", "b"} for shard in documents(out, manifest.train)
    )
    everything = [each for shard in documents(out, manifest.shards) for each in shard]
    assert len(everything) == len(set(everything)) == 8000


def test_a_budget_leaves_the_rest_unread(tmp_path):
    (tmp_path / "z.jsonl").write_text("broken")
    sources(tmp_path, 4000)
    node_data("prepare", tmp_path, "--out", tmp_path / "out", "--max-tokens", "8k")
    assert sum(shard.tokens for shard in read_manifest(tmp_path / "out").train) == 8000


def test_text_mixes_with_chats_and_each_keeps_its_loss(tmp_path):
    chats, (text,) = (
        chatty.write(tmp_path / "chats.jsonl", chatty.squares(40)),
        sources(tmp_path, 200),
    )
    chatty.prepare(tmp_path, chats, text, "--weights", "1,1", "--max-tokens", 3000)
    decode, kinds = chatty.tokenizer().decode, set()
    for example in chatty.shown(tmp_path):
        whole = decode(example["ids"])
        kinds.add(is_chat := whole.startswith("<|im_start|>user"))
        assert whole.endswith("<|im_end|>\n" if is_chat else "<|end|>")
        assert all(example["loss_mask"]) != is_chat
    assert kinds == {True, False}


@pytest.mark.parametrize("weights", ["1", "1,0", "1,-1", "1,nan", "a,b", "1;2", "1,2,3"])
def test_weights_are_one_positive_number_for_each_source(tmp_path, weights):
    with pytest.raises(OperatorError, match="a number above 0 for each of the 2"):
        node_data("prepare", "a", "b", "--out", tmp_path, "--weights", weights)
