import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from protocol.base.errors import OperatorError
from protocol.training.model.causal_lm import fresh_weights, parse_config
from protocol.training.model.jais import JaisForCausalLM, alibi_slopes
from protocol.training.model.model_files import load_weights, save_model

SETTINGS = {
    "model_type": "jais",
    "vocab_size": 50,
    "hidden_size": 68,
    "num_hidden_layers": 2,
    "num_attention_heads": 17,
    "intermediate_size": 40,
    "embeddings_scale": 9.17,
    "output_logits_scale": 0.26,
    "scale_qk_dot_by_d": True,
    "kernel_rate_scale": 0.25,
    "initializer_range": 0.04,
    "output_initializer_range": 0.008,
    "embedding_initializer_range": 0.09,
}
SLOPES_OF_17 = [2 ** (-head / 2) for head in range(1, 17)] + [2**-0.25]
TOKENS = [3, 41, 7, 7, 0, 49, 12]


def jais(**changes):
    torch.manual_seed(0)
    return JaisForCausalLM(parse_config(SETTINGS | changes)).eval()


def scrambled(**changes):
    """Large weights, and biases that are not zero, so that every term shows in the logits."""
    model = jais(**changes).double().requires_grad_(False)
    for value in model.parameters():
        value.normal_(std=0.5)
    return model


def naive_logits(weights, tokens):
    """The formulas, one token and one head at a time."""

    def norm(x, name):
        centred = (x - x.mean()) / math.sqrt(((x - x.mean()) ** 2).mean() + 1e-5)
        return centred * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def affine(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    stream = [weights["wte.weight"][token] * 9.17 for token in tokens]
    for block in ("h.0", "h.1"):
        qkv = [affine(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn") for x in stream]
        q, k, v = zip(*(row.view(3, 17, 4) for row in qkv), strict=True)
        for i in range(len(tokens)):
            heads = []
            for h, slope in enumerate(SLOPES_OF_17):
                odds = [math.exp(q[i][h] @ k[j][h] / 4 - slope * (i - j)) for j in range(i + 1)]
                heads.append(sum(odd * v[j][h] for j, odd in enumerate(odds)) / sum(odds))
            x = stream[i] + affine(torch.cat(heads), f"{block}.attn.c_proj")
            normed = norm(x, f"{block}.ln_2")
            value, gate = affine(normed, f"{block}.mlp.c_fc"), affine(normed, f"{block}.mlp.c_fc2")
            stream[i] = x + affine(value * gate / (1 + (-gate).exp()), f"{block}.mlp.c_proj")
    return torch.stack([weights["wte.weight"] @ norm(x, "ln_f") * 0.26 for x in stream])


def test_logits_and_loss_follow_the_formulas():
    model, ids = scrambled(), torch.tensor([TOKENS])
    expected = naive_logits(model.transformer.state_dict(), TOKENS)
    output = model(ids, labels=ids)
    torch.testing.assert_close(output.logits[0], expected, rtol=0, atol=1e-6)
    loss = torch.nn.functional.cross_entropy(expected[:-1], ids[0, 1:])
    assert output.loss.item() == pytest.approx(loss.item(), rel=1e-5)


def test_slopes_are_those_of_the_alibi_paper():
    assert alibi_slopes(8) == [2.0**-n for n in range(1, 9)]
    assert alibi_slopes(6) == [2.0**-n for n in (2, 4, 6, 8, 1, 3)]


def test_each_matrix_is_drawn_from_its_own_truncated_normal():
    spreads = {"wte": 0.09, "c_attn": 0.04, "c_fc": 0.04, "c_fc2": 0.04, "c_proj": 0.008}
    for name, value in jais().named_parameters():
        *_, module, kind = name.split(".")
        if value.ndim == 1:
            assert (value == (kind == "weight")).all(), name
        else:
            assert value.abs().max() <= 2 * spreads[module], name
            # Truncation at two deviations leaves 0.88 of the spread.
            assert value.std().item() == pytest.approx(0.88 * spreads[module], rel=0.06), name


def test_only_the_blocks_matrices_learn_more_slowly():
    layers = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_fc2", "mlp.c_proj")
    expected = {f"transformer.h.{n}.{layer}.weight": 0.25 for n in (0, 1) for layer in layers}
    assert jais().learning_rate_scales() == expected


@pytest.mark.parametrize("positions", ["alibi", "learned"])
def test_the_cache_and_padding_change_nothing_that_is_generated(positions):
    model = scrambled(position_embedding_type=positions, tie_word_embeddings=False)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    plain = model.generate(torch.tensor([[5, 6, 7]]), use_cache=False, **options)
    padded, mask = torch.tensor([[0, 0, 5, 6, 7]]), torch.tensor([[0, 0, 1, 1, 1]])
    cached = model.generate(padded, attention_mask=mask, use_cache=True, **options)
    torch.testing.assert_close(cached.logits, plain.logits)


def test_activation_checkpointing_keeps_the_gradients():
    plain, checkpointed, ids = jais().train(), jais().train(), torch.tensor([TOKENS])
    checkpointed.activation_checkpointing_enable()
    for model in (plain, checkpointed):
        model(ids, labels=ids).loss.backward()
    assert checkpointed.is_activation_checkpointing
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (plain, checkpointed)))


def test_the_auto_classes_load_a_checkpoint_with_its_embeddings_tied(tmp_path):
    config = parse_config(SETTINGS)
    weights = fresh_weights(config, seed=1)
    save_model(config, weights, tmp_path / "ours")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.config.output_logits_scale == 0.26
    model.save_pretrained(tmp_path / "theirs")
    assert torch.equal(load_weights(config, tmp_path / "theirs"), weights)


def test_the_published_key_names_are_understood():
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_inner": None}
    scales = {"mup_width_scale": 0.1, "mup_output_alpha": 2.0, "mup_embeddings_scale": 14.6}
    config = parse_config({"model_type": "jais", "mup_scale_qk_dot_by_d": True} | sizes | scales)
    assert (config.hidden_size, config.intermediate_size, config.num_hidden_layers) == (32, 128, 1)
    assert (config.output_logits_scale, config.kernel_rate_scale) == (0.2, 0.1)
    assert (config.embeddings_scale, config.scale_qk_dot_by_d) == (14.6, True)


@pytest.mark.parametrize(
    "change",
    [{"position_embedding_type": "rotary"}, {"alibi_scaling": {"factor": 2}}, {"hidden_size": 64}],
)
def test_a_setting_that_the_model_lacks_is_refused(change):
    with pytest.raises(OperatorError, match=next(iter(change))):
        parse_config(SETTINGS | change)
