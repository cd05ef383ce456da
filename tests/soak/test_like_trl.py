"""`data prepare` against TRL's `SFTTrainer`. It downloads SmolLM2's tokenizer."""

import json
from copy import deepcopy
from importlib.resources import files

import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.node.owner.data.chatty import node_data, turns, write

pytestmark = pytest.mark.soak

TEMPLATES = {
    "smollm2": [],
    "qwen2_5": [],
    "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
    "phi3": ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
    "mistral_v3": [],
}
"""The published templates, which have no marks, with the special tokens that each needs."""
CHATS = [
    turns("What is 2 + 2?", "Four."),
    turns("Held out", "and never compared"),
    turns(
        "Hi ", "Hello!\n\nHow can I help? 😀", "Say 'café' in 日本語", " カフェ\n", "Thanks", "👍"
    ),
    turns("def f():\n    pass", "```python\nprint('<b>')\n```"),
]
RECORDS = {
    "messages": [{"messages": chat} for chat in CHATS],
    "sharegpt": [
        {"conversations": [{"from": each["role"], "value": each["content"]} for each in chat]}
        for chat in CHATS
    ],
    "completion": [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in CHATS],
    "plain": [{"prompt": chat[0]["content"], "completion": chat[1]["content"]} for chat in CHATS],
}


@pytest.mark.parametrize("form", RECORDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_ids_and_masks_are_those_of_trl(tmp_path, template, form):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer, maybe_convert_to_chatml

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(TEMPLATES[template], special_tokens=True)
    if template != "smollm2":
        tokenizer.chat_template = (files("trl") / f"chat_templates/{template}.jinja").read_text()
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    source, out = write(tmp_path / "chats.jsonl", RECORDS[form]), tmp_path / "out"
    node_data("prepare", source, "--tokenizer", tmp_path / "tokenizer", "--out", out)
    ours = json.loads(node_data("show", out, "--json"))

    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **size))
    settings = SFTConfig(
        str(tmp_path / "trl"),
        use_cpu=True,
        report_to="none",
        assistant_only_loss=form in ("messages", "sharegpt"),
    )
    # It gives masks for ShareGPT only once it is converted.
    records = Dataset.from_list([maybe_convert_to_chatml(each) for each in deepcopy(RECORDS[form])])
    trainer = SFTTrainer(model, settings, train_dataset=records, processing_class=tokenizer)
    theirs = [
        {"ids": row["input_ids"], "loss_mask": [int(label != -100) for label in row["labels"]]}
        for row in trainer.train_dataset
    ]
    del theirs[1]
    assert ours == theirs
