"""Skip the prefix that a prompt shares with its corrupted prompt, using a KV cache.

Before the first token at which they differ, both prompts have the same activations, so h − ε is 0
and no gate has an effect. A gated pass can therefore start at that token, and read the earlier
keys and values from the corrupted prompt's pass.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformers import DynamicCache

from ibc_lite.graph import Activations, Level
from ibc_lite.model.forward import has_hooks, next_token_logits, record
from ibc_lite.model.probing import Probe, cache_probe

# The contents of a KV cache. The axis of size 2 holds the keys, then the values.
KeyValues = Float[Tensor, "batch layer 2 head pos d_head"]


class RecordedActivations(dict[str, Tensor]):
    """The activations of an ungated forward pass, with its tokens and its keys and values."""

    def __init__(
        self, activations: Activations, tokens: Int[Tensor, "batch pos"], key_values: KeyValues
    ) -> None:
        super().__init__(activations)
        self.tokens = tokens
        self.key_values = key_values


def supports_prefix_cache(model: TransformerBridge) -> bool:
    """Return whether a pass may skip a prefix. A user's hook may depend on every position."""
    return not has_hooks(model) and _is_prefix_cache_exact(model)


@cache_probe
def _is_prefix_cache_exact(probe: Probe) -> bool:
    """Return whether each layer caches its own keys and values, and they reproduce a full pass."""
    cache = DynamicCache()
    try:
        record(probe.model, probe.corrupted, "node", cache)
        prefix_cache = build_kv_cache(stack_kv_cache(cache), cache.get_seq_length() // 2)
        logits = next_token_logits(probe.model, probe.corrupted, prefix_cache)
    except Exception:  # A model that ignores the cache, or needs another kind, can fail anywhere.
        return False
    return len(cache) == probe.graph.n_layers and probe.matches_corrupted(logits)


def record_with_kv_cache(
    model: TransformerBridge, tokens: Int[Tensor, "batch pos"], level: Level
) -> Activations:
    """Record `tokens` at `level`, with the keys and values if `model` supports a prefix cache."""
    if not supports_prefix_cache(model):
        return record(model, tokens, level)
    cache = DynamicCache()
    activations = record(model, tokens, level, cache)
    return RecordedActivations(activations, tokens, stack_kv_cache(cache))


def build_prefix_cache(
    tokens: Int[Tensor, "batch pos"], ablation_values: Activations
) -> DynamicCache | None:
    """Return a KV cache of the prefix that each prompt shares with its recorded ablation values.

    The batch's shortest shared prefix sets the length. Returns None if `ablation_values` has no
    recorded keys and values.
    """
    if not isinstance(ablation_values, RecordedActivations):
        return None
    is_shared = (tokens == ablation_values.tokens).all(dim=0).tolist()
    is_shared[-1] = False  # The last position always runs, because it produces the logits.
    return build_kv_cache(ablation_values.key_values, prefix_length=is_shared.index(False))


def stack_kv_cache(cache: DynamicCache) -> KeyValues:
    """Stack the keys and values of a filled KV cache into one tensor."""
    return torch.stack([torch.stack([keys, values], dim=1) for keys, values, *_ in cache], dim=1)


def build_kv_cache(key_values: KeyValues, prefix_length: int) -> DynamicCache:
    """Return a KV cache of the first `prefix_length` positions. It is valid for one pass."""
    cache = DynamicCache()
    if prefix_length > 0:
        for layer, prefix in enumerate(key_values[..., :prefix_length, :].unbind(dim=1)):
            cache.update(prefix[:, 0], prefix[:, 1], layer)
    return cache


def count_bytes(ablation_values: Activations) -> int:
    """Return the size of `ablation_values` in bytes, including any recorded keys and values."""
    byte_count = sum(activation.nbytes for activation in ablation_values.values())
    if isinstance(ablation_values, RecordedActivations):
        byte_count += ablation_values.key_values.nbytes
    return byte_count
