"""A small config of any family in transformers, made from that family's defaults."""

import json
import re

from transformers import CONFIG_MAPPING, PretrainedConfig

VOCAB = 272
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim": 32,
    r"(attention_hidden|input_embedding|output_embedding)_size|lru_width|hidden_size_\w+": 32,
    r"adapter_(in|input|out)_(dim|size)": 32,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|filter_size)\w*|d_ff|dff|d_inner|n_inner": 32,
    r"(num_|n_)(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks": 2,
    r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads": 2,
    r"(\w+_)?head_dim|d_head|d_kv|kv_channels|attention_head_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w*(lora_rank|d_state|state_size)|(\w+_)?chunk_size": 8,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|moe_top_k|top_k_experts|top_k": 2,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 64,
}
_ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
_SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROTARY | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 4]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"mamba_d_head": 32} for name in ("bamba", "granitemoehybrid")},
    "falcon_h1": {"mamba_d_head": 32, "mamba_d_ssm": 64},
    "mamba2": {"head_dim": 32},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}
"""Where the defaults do not fit together, or no longer do when they are small."""


def shrunken(family):
    """As `save_pretrained` would write it."""
    return json.loads(_shrink(CONFIG_MAPPING[family]()).to_json_string(use_diff=False))


def _shrink(default):
    changes = {}
    for key, value in vars(default).items():
        if isinstance(value, PretrainedConfig):
            changes[key] = _shrink(value).to_dict()
        elif type(value) is int and value > 0:
            sizes = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)]
            if sizes:
                changes[key] = sizes[-1]
            elif key.endswith(("_token_id", "_index")) and value >= VOCAB:
                changes[key] = VOCAB - 1
    for derived in ("qk_head_dim", "head_dim") if "qk_rope_head_dim" in changes else ():
        changes.pop(derived, None)
    if hasattr(default, "is_decoder"):
        changes["is_decoder"] = True
    if default.is_encoder_decoder:
        changes["is_encoder_decoder"] = False
    return type(default)(**changes | _SPECIAL.get(default.model_type, {}))
