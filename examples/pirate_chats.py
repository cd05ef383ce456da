"""Prints chats in which a pirate explains Python's standard library, as JSON Lines: as many
as its argument says, or all 1,500."""

import ast
import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def chats() -> list[dict[str, Any]]:
    found = [
        {
            "messages": [
                {"role": "user", "content": f"What does {name} do?"},
                {"role": "assistant", "content": f"Arr, matey! {summary} Savvy?"},
            ]
        }
        for name, summary in _summaries()
    ]
    random.Random(0).shuffle(found)
    return found


def _summaries() -> Iterator[tuple[str, str]]:
    """Each public function whose docstring begins with one short sentence."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                line = (ast.get_docstring(node) or "").partition("\n")[0]
                if 20 < len(line) < 80 and line.endswith("."):
                    yield f"{node.name} in {path.stem}", line


if __name__ == "__main__":
    for chat in chats()[: int(sys.argv[1]) if sys.argv[1:] else None]:
        print(json.dumps(chat))
