"""Reading and changing a part of one tensor of somebody else's model, whatever its layout."""

import torch
from torch import Tensor


class Access:
    """In a model that one process holds. `part` is of the tensor, flattened."""

    def read(self, name: str, own: Tensor, part: slice) -> Tensor:
        return own.detach().flatten()[part]

    def write(self, name: str, own: Tensor, part: slice, values: Tensor) -> None:
        _set_part(own, part, values)

    def add(self, name: str, own: Tensor, part: slice, values: Tensor) -> None:
        if own.is_contiguous():
            own.detach().view(-1)[part].add_(values.to(own.device))
        else:
            _set_part(own, part, own.detach().flatten()[part].cpu().double() + values.cpu())


def _set_part(tensor: Tensor, part: slice, values: Tensor) -> None:
    tensor = tensor.detach()
    if tensor.is_contiguous():
        tensor = tensor.view(-1)[part]
    elif len(values) < tensor.numel():
        whole = tensor.to("cpu", torch.promote_types(tensor.dtype, values.dtype), copy=True)
        whole = whole.flatten()
        whole[part] = values
        values = whole
    if values.is_floating_point() and not (tensor.is_floating_point() or tensor.is_complex()):
        values = values.round()
    values = values.view(tensor.shape)
    # An expanded buffer cannot be written, and need not be.
    if tensor.is_contiguous() or not torch.equal(tensor, values.to(tensor)):
        tensor.copy_(values)
