"""Real text that is on every machine already: the Python standard library's source."""

import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from node.owner.data.folder import TOKENIZER_FOLDER
from node.owner.data.tokenizer import Passage, load_encoder
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.training.data.shards import MANIFEST_FILE, ShardIndex, ShardWriter

_HELD_OUT_ONE_IN = 16
_TESTS = {"test", "tests", "idle_test"}
# Generated tables, and packages that distributions ship apart.
_LEFT_OUT = {"encodings", "pydoc_data", "idlelib", "lib2to3", "tkinter", "turtledemo", "distutils"}


def prepare_stdlib(out: Path, *, tokenizer: str | None = None) -> ShardIndex:
    """Whole files are held out, chosen by name."""
    root, encoder = Path(sysconfig.get_path("stdlib")), load_encoder(tokenizer)
    train = ShardWriter(out, "train", encoder.vocab_size)
    held_out = ShardWriter(out, "held_out", encoder.vocab_size)
    with train, held_out:
        for name in _sources(root):
            source = (root / name).read_bytes()
            is_held_out = zlib.crc32(name.as_posix().encode()) % _HELD_OUT_ONE_IN == 0
            if source.strip():
                (ids,) = encoder.encode([Passage(source.decode())])
                (held_out if is_held_out else train).write(ids, len(source))
    if not train.shards or not held_out.shards:
        raise OperatorError(f"this Python has no source files in {root}; give text with --data")
    manifest = ShardIndex(encoder.vocab_size, train.shards, held_out.shards)
    encoder.save(out / TOKENIZER_FOLDER)
    write_atomically(out / MANIFEST_FILE, manifest.encode())
    return manifest


def _sources(root: Path) -> Iterator[Path]:
    for module in sorted(sys.stdlib_module_names - _LEFT_OUT):
        for path in [root / f"{module}.py", *sorted((root / module).rglob("*.py"))]:
            name = path.relative_to(root)
            if path.is_file() and _TESTS.isdisjoint(name.parts):
                yield name
