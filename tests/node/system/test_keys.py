import pytest

from node.system.keys import open_choice
from node.system.settings import WalletChoice

WORDS = "legal winner thank year wave sausage worth useful legal winner thank yellow"


@pytest.mark.parametrize("form", ['"{}"', "'{}'", "{}\r"])
def test_a_hotkey_as_dockers_env_file_leaves_it_is_the_same_hotkey(form):
    plain, kept = (open_choice(WalletChoice(secret=each)) for each in (WORDS, form.format(WORDS)))
    assert kept.hotkey.ss58_address == plain.hotkey.ss58_address
