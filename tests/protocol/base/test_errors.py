import errno

import pytest

from protocol.base.errors import disk_trouble


@pytest.mark.parametrize(
    ("number", "cure"),
    [
        (errno.ENOSPC, "free some space"),
        (errno.EACCES, "to this user"),
        (errno.EMFILE, "at a limit"),
    ],
)
def test_each_kind_of_disk_trouble_has_its_own_cure(number, cure):
    assert cure in disk_trouble(OSError(number, "failed"))
