"""Temporarily freeze a model's weights in a given precision, and restore its state afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import NormalizationBridge

from ibc_lite.graph import get_original_weight
from ibc_lite.model.forward import get_lock
from ibc_lite.model.kernels import get_optimized_forward


@contextmanager
def frozen(model: TransformerBridge, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Replace the model's parameters with frozen ones in `dtype`, and disable dropout.

    The original parameters are never modified, and are restored on exit. A frozen parameter shares
    the original's memory unless its dtype or layout differs. Inside the block, the model also uses
    the optimized functions of `kernels.py` and PyTorch's native layer norm. Another thread that
    uses the model waits until the block exits.
    """
    unembed = model.unembed.original_component
    frozen_weights: dict[Tensor, Tensor] = {}  # Keyed by the original, so tied weights stay tied.
    grad_enabled = torch.is_grad_enabled()
    with get_lock(model), ExitStack() as stack:
        unembed_weight = unembed.weight
        # A caller's inference mode would forbid gradients, and autocast would change the precision.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.autocast(unembed_weight.device.type, enabled=False))

        def override_attribute(module: nn.Module, name: str, value: object) -> None:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for module in model.original_model.modules():
            if module.training:
                override_attribute(module, "training", False)
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight not in frozen_weights:
                    values = weight.detach().to(dtype)
                    frozen_weights[weight] = _create_frozen_parameter(weight, values)
                override_attribute(module, name, frozen_weights[weight])
            if "forward" not in vars(module) and (forward := get_optimized_forward(module)):
                stack.enter_context(override_forward(module, forward))
            if type(module) is NormalizationBridge:
                override_attribute(module, "use_native_layernorm_autograd", True)
        for name, buffer in list(unembed.named_buffers(recurse=False)):
            override_attribute(unembed, name, buffer.to(dtype))
        if dtype == torch.bfloat16 and model.cfg.output_logits_soft_cap <= 0:
            # GPT-2's logits are near −100, where bfloat16 has a resolution of 0.5. Softmax is
            # shift-invariant, so centre the logits on 0, where the resolution is much finer.
            values = unembed_weight.detach()
            centred = (values - values.mean(dim=0)).to(dtype)
            override_attribute(unembed, "weight", _create_frozen_parameter(unembed_weight, centred))
        yield


@contextmanager
def override_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Temporarily replace the `forward` method of one module instance."""
    attributes = vars(module)
    previous_forward = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if previous_forward is not None:
            attributes["forward"] = previous_forward


def _create_frozen_parameter(weight: Tensor, values: Tensor) -> nn.Parameter:
    """Return a parameter that holds `values`, to substitute for `weight`."""
    parameter = nn.Parameter(values.contiguous(), requires_grad=False)
    # The checksum hashes the original, so freezing does not change the model's identity.
    vars(parameter)["original"] = get_original_weight(weight)
    return parameter
