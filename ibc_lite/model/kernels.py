"""Faster implementations of linear layers and GELU, which `frozen` installs temporarily."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

# Without AVX-512, oneDNN is faster than MKL up to these row counts, by the weight's layout.
MAX_ONEDNN_ROWS = 8
MAX_ONEDNN_ROWS_IF_TRANSPOSED = 128


def get_optimized_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return a faster `forward` for a module with frozen weights, or None if there is none."""
    if type(module) is NewGELUActivation:  # Hugging Face computes it in eight separate operations.
        return partial(nn.functional.gelu, approximate="tanh")
    if (type(module) is nn.Linear or type(module) is Conv1D) and _can_use_onednn(module.weight):
        return partial(_apply_linear, module)
    return None


def has_avx512() -> bool:
    """Return whether the CPU supports AVX-512."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def is_onednn_available() -> bool:
    """Return whether oneDNN's linear operator works. It is private, so a release may change it."""
    inputs = torch.arange(6.0).view(2, 3)
    weight = torch.arange(12.0).view(3, 4)
    bias = torch.ones(4)
    try:
        return torch.equal(_apply_onednn_linear(inputs, weight, bias), inputs @ weight + bias)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _can_use_onednn(matrix: Tensor) -> bool:
    is_float32_matrix = matrix.is_cpu and matrix.dtype == torch.float32 and min(matrix.shape) > 1
    return is_float32_matrix and is_onednn_available()


def _is_onednn_faster(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether oneDNN, which PyTorch bundles, multiplies faster than its default of MKL."""
    max_rows = MAX_ONEDNN_ROWS_IF_TRANSPOSED if weight.T.is_contiguous() else MAX_ONEDNN_ROWS
    return has_avx512() or len(inputs) <= max_rows  # MKL does not use AVX-512 on AMD CPUs.


def _apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight.T, bias, "none", [], "")
    return outputs


def _apply_linear(module: Any, inputs: Tensor) -> Tensor:
    weight = module.weight if isinstance(module, Conv1D) else module.weight.T  # [in, out]
    outputs: Tensor = _FrozenLinear.apply(inputs.flatten(0, -2), weight, module.bias)
    return outputs.unflatten(0, inputs.shape[:-1])


class _FrozenLinear(torch.autograd.Function):
    """inputs @ weight + bias, differentiable only with respect to the inputs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        if _can_use_onednn(inputs) and _is_onednn_faster(inputs, weight):
            return _apply_onednn_linear(inputs, weight, bias)
        return inputs @ weight if bias is None else torch.addmm(bias, inputs, weight)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, None]:
        # Calling `apply` makes the backward pass differentiable, for second derivatives.
        return _FrozenLinear.apply(output_grad, ctx.weight.T, None), None, None
