import random

import pytest

from node.stores.repos import HubError, HubStore, Repo
from protocol.base.errors import OperatorError

MB = 10**6


def add_checkpoints(repo, count):
    data = repo.add_small(b"d" * 3 * MB)
    for number in range(count):
        files = {"data": data, "weights": repo.add_small(bytes([number]) * MB)}
        repo.tag(f"run.{number}.0", repo.commit(repo.refs.main or None, files, "ada", "A round"))


@pytest.mark.parametrize("limit", [{"history_bytes": 2.5 * MB}, {"commits": 3}])
def test_trimming_keeps_the_newest_commits_under_their_ids(tmp_path, limit):
    repo = HubStore(tmp_path, {}).reserve("ada/run")
    add_checkpoints(repo, 6)
    tags = repo.refs.tags

    repo.trim(**limit)

    assert repo.refs.tags == {name: tags[name] for name in ("run.3.0", "run.4.0", "run.5.0")}
    assert [each for each, _ in repo.history(repo.refs.main)] == [*repo.refs.tags.values()][::-1]
    assert repo.stored_bytes() == (3 + 3) * MB
    with pytest.raises(HubError, match="Revision not found"):
        repo.resolve(tags["run.2.0"])


def test_trimming_also_drops_what_only_a_tag_kept_but_never_the_newest_commit(tmp_path):
    repo = HubStore(tmp_path, {}).reserve("ada/run")
    add_checkpoints(repo, 3)
    repo.squash("ada", "Squash")

    repo.trim(history_bytes=0)

    again = HubStore(tmp_path, {}).find("ada/run")
    assert again.refs.tags == {}
    assert again.stored_bytes() == 4 * MB
    assert again.blob_path(again.read(again.refs.main).files["weights"].sha256).exists()


def test_emptied_refs_name_their_repo_and_the_cure(tmp_path):
    add_checkpoints(HubStore(tmp_path, {}).reserve("ada/run"), 1)
    (tmp_path / "ada/run/refs.json").write_bytes(b"")
    with pytest.raises(OperatorError, match=r"ada/run/refs\.json is damaged; remove"):
        HubStore(tmp_path, {})


def test_trimming_spares_a_kept_tag_and_counts_it_first(tmp_path):
    repo = HubStore(tmp_path, {}).reserve("ada/run")
    add_checkpoints(repo, 6)

    assert repo.trim(history_bytes=2.5 * MB, keep=["run.1.0", "absent"]) // MB == 2
    assert list(repo.refs.tags) == ["run.1.0", "run.4.0", "run.5.0"]
    repo.trim(history_bytes=0, keep=["run.1.0"])
    assert list(repo.refs.tags) == ["run.1.0", "run.5.0"]
    assert repo.stored_bytes() == (3 + 2) * MB


def test_trimming_reads_no_old_tree_even_after_a_restart(tmp_path, monkeypatch):
    add_checkpoints(repo := HubStore(tmp_path, {}).reserve("ada/run"), 20)
    repo.trim()
    repo, read, reading = HubStore(tmp_path, {}).find("ada/run"), set(), Repo.read
    monkeypatch.setattr(Repo, "read", lambda repo, each: read.add(each) or reading(repo, each))

    repo.trim(history_bytes=15.5 * MB)

    assert read == {repo.refs.main}
    assert len(repo.refs.tags) == 16


@pytest.mark.parametrize("seed", range(4))
def test_trimming_leaves_just_the_blobs_of_the_commits_that_stay(tmp_path, seed):
    """Contents come back after they were replaced, and steps are lost or damaged."""
    draw, folder, files = random.Random(seed), tmp_path / "ada/run", {}
    repo = HubStore(tmp_path, {}).reserve("ada/run")
    for _ in range(60):
        files[draw.choice("abc")] = repo.add_small(bytes([draw.randrange(8)]) * 1000)
        commit = repo.commit(repo.refs.main or None, files, "ada", "A round")
        if draw.random() < 0.15:
            repo.tag("kept", commit, move=True)
        if draw.random() < 0.2:
            for path in sorted(folder.glob("steps/*"))[::2]:
                path.write_bytes(b"")
            repo = HubStore(tmp_path, {}).find("ada/run")

        repo.trim(history_bytes=draw.randrange(12_000), keep=["kept"])

        left = [repo.read(path.stem) for path in folder.glob("commits/*")]
        named = {file.sha256 for each in left for file in each.files.values()}
        assert named == {path.name for path in folder.glob("blobs/*")}
        assert all(map(repo.resolve, repo.refs.tags))
