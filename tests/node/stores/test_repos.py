import pytest

from node.stores.repos import HubError, HubStore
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
