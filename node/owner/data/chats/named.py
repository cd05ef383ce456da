"""The chat template that `--chat-template` names: one of ours, a file, or another tokenizer's."""

from pathlib import Path

from node.owner.data.tokenizer import load_tokenizer
from protocol.base.errors import OperatorError

MAX_TEMPLATE_BYTES = 2**20

TEMPLATES = {
    "chatml": (
        "{% for m in messages %}"
        r"{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    # It needs no special token but the end of a document, which nearly every tokenizer has.
    "zephyr": (
        "{% for m in messages %}"
        r"{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
    ),
}
CHOICES = f"{', '.join(TEMPLATES)}, a Jinja file, or a model that has one"


def named_template(name: str) -> str:
    if name in TEMPLATES:
        return TEMPLATES[name]
    path = Path(name).expanduser()
    if path.is_file():
        try:
            if path.stat().st_size > MAX_TEMPLATE_BYTES:
                raise ValueError(f"it has over {MAX_TEMPLATE_BYTES:,} bytes")
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise OperatorError(f"{name} is no chat template ({error}); name {CHOICES}") from None
    if (path.is_dir() or "/" in name) and (other := load_tokenizer(name)).chat_template:
        return other.get_chat_template()
    raise OperatorError(f"--chat-template {name} names no template; give {CHOICES}")
