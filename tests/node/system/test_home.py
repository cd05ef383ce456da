import stat

import pytest

from node.devnet.server import hosting
from node.host.membership import make_default
from node.host.start import hold_home
from node.system.home import Home
from protocol.base.files import write_atomically


def others_can_reach(path, root):
    folders = [folder for folder in path.parents if folder.is_relative_to(root)]
    return all(folder.stat().st_mode & 0o011 for folder in folders)


def fill(home):
    folders = home.host, home.memberships, home.state("key", "run"), home.cache, home.running
    for folder in folders:
        write_atomically(folder / "file", b"private")
    return [folder / "file" for folder in folders]


@pytest.mark.parametrize("mode", [0o755, 0o777, 0o750, 0o2775])
def test_a_home_that_was_there_before_is_closed_with_what_it_holds(tmp_path, mode):
    fill(Home(tmp_path))
    (tmp_path / "run.yaml").touch()
    tmp_path.chmod(mode)
    Home.open(tmp_path)
    assert tmp_path.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("mode", "other"), [(0o1777, "model"), (0o755, "project")])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_folder_with_other_uses_stays_open_and_our_files_do_not(tmp_path, mode, other, is_used):
    (tmp_path / other).mkdir()
    tmp_path.chmod(mode)
    if is_used:
        fill(Home(tmp_path))
    files = fill(Home.open(tmp_path))
    assert stat.S_IMODE(tmp_path.stat().st_mode) == mode
    assert [file for file in files if others_can_reach(file, tmp_path)] == []


@pytest.mark.parametrize("is_old", [False, True])
async def test_in_a_folder_with_other_uses_nothing_at_the_top_is_open(tmp_path, is_old):
    tmp_path.chmod(0o1777)
    async with hosting(home := Home.open(tmp_path)) as devnet:
        devnet.keys.state.global_repo = "ada/run"
        devnet.advertise()
        with hold_home(home):
            make_default(home, "host")
            if is_old:
                for path in tmp_path.iterdir():
                    path.chmod(0o755)
                Home.open(tmp_path)
            modes = {path.name: path.stat().st_mode & 0o077 for path in tmp_path.iterdir()}
    assert {"private.json", "devnet.json", "devnet", "host.lock"} <= modes.keys()
    assert [name for name, mode in modes.items() if mode] == []
