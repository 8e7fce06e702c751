"""A safetensors file is mapped as it is, and in an old one, such as GPT-2's, a float may start at any byte."""

import torch
from torch import Tensor, nn


def align(tensor: Tensor) -> Tensor:
    """Moves the tensor's elements, if kernels could not read them where they are."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    if is_plain and tensor.data_ptr() % tensor.element_size():
        tensor.data = tensor.data.clone()
    return tensor
