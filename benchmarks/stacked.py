"""All miners of a lab swarm as one stack of Llamas, so that one pass takes everybody's step.

The optimizers are the product's. Only the passes are written here, and a test holds them to the
product's `Trainer`.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PretrainedConfig

from protocol.training.config import InnerConfig
from protocol.training.devices import has_bfloat16
from protocol.training.model.causal_lm import build_skeleton, hidden_matrices
from protocol.training.optimizers import InnerOptimizer
from protocol.training.sharding import Weight

Tensors = Mapping[str, Tensor]


class Graphed:
    """On a GPU, a function of live tensors is launched as one CUDA graph from its third call on."""

    def __init__(self, function: Callable[[], object], device: torch.device) -> None:
        self._function = function
        self._eager_calls = 2 if device.type == "cuda" else -1

    def __call__(self) -> None:
        if self._eager_calls == 0:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._function()
            self._function = graph.replay
        self._eager_calls -= 1
        self._function()


class StackedMiners:
    def __init__(
        self,
        model: PretrainedConfig,
        inner: InnerConfig,
        start: Tensors,
        count: int,
        lean: bool = False,
    ) -> None:
        self._model, self._inner, self._lean = model, inner, lean
        stacks = {name: torch.stack([values] * count) for name, values in start.items()}
        self.weights = [stacks]
        matrices = hidden_matrices(build_skeleton(model))
        described = [Weight(k, tuple(start[k].shape), stacks[k], 1, k in matrices) for k in start]
        self.optimizers = [InnerOptimizer(described, inner, lean=lean)]
        self._zero = next(iter(start.values())).new_zeros(())
        self._inputs: dict[str, Tensor] = {}
        self._step = Graphed(self._take_step, self._zero.device)
        self._refresh = Graphed(self._measure, self._zero.device)

    def step(self, pages: Tensor, rate_factor: float) -> None:
        self._hold({"pages": pages, "rate": torch.full_like(self._zero, rate_factor)})
        self._step()

    def refresh_factors(self, public: Tensors, rows: Tensor) -> None:
        self._hold({**public, "rows": rows})
        self._refresh()

    def _hold(self, inputs: Tensors) -> None:
        """A graph reads its inputs from the same memory every time."""
        for key, values in inputs.items():
            if key not in self._inputs:
                self._inputs[key] = torch.empty_like(values, device=self._zero.device)
            self._inputs[key].copy_(values, non_blocking=True)

    def _take_step(self) -> None:
        found = self._gradients(self.weights[0], self._inputs["pages"])
        if limit := self._inner.clip_norm:  # Each miner's own, where the optimizer knows one norm.
            norms = torch.cat([each.flatten(1) for each in found.values()], 1).norm(dim=1)
            divisors = (norms / limit).clamp_min(1)
            for each in found.values():
                each.flatten(1).div_(divisors[:, None])
        self.optimizers[0].step(found, self._zero, self._inputs["rate"])

    def _measure(self) -> None:
        rows = self._inputs["rows"]
        copies = {
            k: self._inputs[k].expand(len(rows), *v.shape[1:]) for k, v in self.weights[0].items()
        }
        self.optimizers[0].refresh_factors([self._gradients(copies, rows[:, None])])

    def _gradients(self, stacks: Tensors, pages: Tensor) -> dict[str, Tensor]:
        found = gradients(self._model, stacks, pages)
        return {k: v.bfloat16().float() for k, v in found.items()} if self._lean else found


def gradients(model: PretrainedConfig, stacks: Tensors, pages: Tensor) -> dict[str, Tensor]:
    """For each miner, of its page's mean loss. As in the product, a GPU computes in bfloat16."""
    leaves = {name: values.detach().requires_grad_() for name, values in stacks.items()}
    with torch.autocast(pages.device.type, torch.bfloat16, has_bfloat16(pages.device), False):
        logits = _logits(model, leaves, pages[..., :-1])
    loss = functional.cross_entropy(logits.flatten(0, 1).float(), pages[..., 1:].flatten())
    found = torch.autograd.grad(loss * len(pages), list(leaves.values()))
    return {name: values.contiguous() for name, values in zip(leaves, found, strict=True)}


def _logits(model: PretrainedConfig, weights: Tensors, ids: Tensor) -> Tensor:
    (miners, rows, length), width, head = ids.shape, model.hidden_size, model.head_dim
    speeds = 10000 ** -(torch.arange(0, head, 2, device=ids.device) / head)
    angles = torch.arange(length, device=ids.device)[:, None] * speeds
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)

    def linear(name: str, x: Tensor) -> Tensor:
        return x @ weights[f"{name}.weight"].mT

    def normalised(name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, (width,), eps=1e-6) * weights[f"{name}.weight"][:, None]

    def heads(name: str, x: Tensor) -> Tensor:
        return linear(name, x).view(miners * rows, length, -1, head).transpose(1, 2)

    def rotated(x: Tensor) -> Tensor:
        return torch.addcmul(x * cos, x.roll(head // 2, -1), sin)

    x = weights["model.embed_tokens.weight"].gather(
        1, ids.flatten(1)[..., None].expand(-1, -1, width)
    )
    for layer in (f"model.layers.{number}" for number in range(model.num_hidden_layers)):
        h = normalised(f"{layer}.input_layernorm", x)
        q, k, v = (heads(f"{layer}.self_attn.{letter}_proj", h) for letter in "qkv")
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.transpose(1, 2).reshape(x.shape))
        h = normalised(f"{layer}.post_attention_layernorm", x)
        gate, up = linear(f"{layer}.mlp.gate_proj", h), linear(f"{layer}.mlp.up_proj", h)
        x = x + linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
    return linear("lm_head", normalised("model.norm", x))
