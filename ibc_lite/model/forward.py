"""Forward passes that return logits or activations, and leave the model's state unchanged."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformers import DynamicCache

from ibc_lite.graph import Activations, Graph, Level

Hook = tuple[str, Callable[..., Tensor | None]]  # A hook name, and the function to run there.

PADDING_TOKEN = -1  # Precedes the shorter prompts of a batch. See `padding.py`.

_LOCKS: WeakKeyDictionary[TransformerBridge, RLock] = WeakKeyDictionary()


def get_lock(model: TransformerBridge) -> RLock:
    """Return the lock that a thread holds while it hooks, freezes or moves `model`.

    Hooks and frozen weights belong to the model, so they would also affect another thread's pass.
    """
    return _LOCKS.setdefault(model, RLock())


@contextmanager
def use_hooks(model: TransformerBridge, hooks: list[Hook]) -> Iterator[None]:
    """Register `hooks` inside the `with` block, while other threads wait for the model."""
    with get_lock(model), model.hooks(fwd_hooks=hooks):
        yield


def next_token_logits(
    model: TransformerBridge, tokens: Int[Tensor, "batch pos"], cache: DynamicCache | None = None
) -> Float[Tensor, "batch vocab"]:
    """Return the logits at the last position. No other position is unembedded.

    Args:
        model: The model.
        tokens: Prompts of equal length, on any device.
        cache: A KV cache. The pass skips the positions that it holds, and appends the others.
    """

    def select_last_position(residual: Tensor, hook: HookPoint) -> Tensor:
        # The unembedding's matmul is five times slower on a non-contiguous slice.
        return residual[:, -1:].contiguous()

    with use_hooks(model, [("unembed.hook_in", select_last_position)]):
        logits = _run_model(model, tokens, cache)
    return logits[:, 0].to(torch.promote_types(logits.dtype, torch.float32))


def record(
    model: TransformerBridge,
    tokens: Int[Tensor, "batch pos"],
    level: Level = "node",
    cache: DynamicCache | None = None,
) -> Activations:
    """Run the model without gradients, and return its sources' outputs by hook name.

    Args:
        model: The model.
        tokens: Prompts of equal length, on any device.
        level: "node" records the heads. "edge" also records the embedding and the MLPs.
        cache: A KV cache, as in `next_token_logits`.
    """
    hook_names = Graph.get_cached(model).get_source_hook_names(level)
    with torch.no_grad(), cache_activations(model, hook_names) as activations:
        _run_model(model, tokens, cache, stop_at_layer=model.cfg.n_layers)
    return activations


@contextmanager
def cache_activations(model: TransformerBridge, hook_names: Iterable[str]) -> Iterator[Activations]:
    """Yield a mapping that receives the activations at `hook_names`, before later hooks run."""
    activations = {}

    def store_activation(activation: Tensor, hook: HookPoint, name: str) -> None:
        activations[name] = activation

    hooks: list[Hook] = [(name, partial(store_activation, name=name)) for name in hook_names]
    with use_hooks(model, hooks):
        yield activations


@contextmanager
def split_residual_inputs(model: TransformerBridge, *, split_heads: bool = True) -> Iterator[None]:
    """Give each target a separate copy of the residual stream, and restore the flags on exit."""
    flags = {"use_attn_in": False, "use_split_qkv_input": split_heads, "use_hook_mlp_in": True}
    with get_lock(model), ExitStack() as stack:
        for flag, value in flags.items():
            set_flag = getattr(model, f"set_{flag}")
            stack.callback(set_flag, getattr(model.cfg, flag))
            set_flag(value)
        yield


def has_hooks(model: TransformerBridge) -> bool:
    """Return whether any hook is registered on the model."""
    with get_lock(model):  # Another thread's temporary hooks do not count.
        return any(hook_point.has_hooks() for hook_point in model.hook_dict.values())


def get_device(model: TransformerBridge) -> torch.device:
    """Return the model's current device, which may differ from the one it was loaded on."""
    return next(model.parameters()).device


def move_to_device(model: TransformerBridge, tensor: Tensor) -> Tensor:
    """Move `tensor` to the model's device, without synchronizing with a GPU."""
    device = get_device(model)
    return tensor.to(device, non_blocking=device.type == "cuda")


def _run_model(
    model: TransformerBridge, tokens: Tensor, cache: DynamicCache | None, **options: Any
) -> Tensor:
    if PADDING_TOKEN not in tokens[:, 0].tolist():
        # Otherwise TransformerLens derives them from the mask, which synchronizes with a GPU.
        options["position_ids"] = None
    tokens = move_to_device(model, tokens)
    is_padding = tokens == PADDING_TOKEN
    options["attention_mask"] = (~is_padding).long()
    tokens = tokens.masked_fill(is_padding, 0)
    if cache is not None:
        options["past_key_values"] = cache
        tokens = tokens[:, cache.get_seq_length() :]
    output: Tensor = model(tokens, use_cache=cache is not None, **options)
    return output
