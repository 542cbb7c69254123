"""Run prompts of different lengths in one batch, by padding them on the left.

Every forward pass has a fixed cost, for reading the weights and registering the hooks. Free text
has few prompts of each length, so without padding that cost would exceed the tokens' own.
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import pad
from transformer_lens.model_bridge import TransformerBridge
from transformers import DynamicCache

from ibc_lite.graph import Activations
from ibc_lite.model.forward import PADDING_TOKEN, next_token_logits, record
from ibc_lite.model.kv_cache import (
    RecordedActivations,
    build_kv_cache,
    stack_kv_cache,
    supports_prefix_cache,
)
from ibc_lite.model.probing import Probe, cache_probe


def supports_padding(model: TransformerBridge) -> bool:
    """Return whether padding leaves a prompt's logits unchanged, with or without a KV cache."""
    return supports_prefix_cache(model) and _is_padding_exact(model)


@cache_probe
def _is_padding_exact(probe: Probe) -> bool:
    """Return whether a padded prompt has its own logits, run whole and from a padded KV cache."""
    cache = DynamicCache()
    record(probe.model, probe.corrupted, "node", cache)
    length = min(2 * cache.get_seq_length(), probe.model.cfg.n_ctx)
    tokens = pad_prompts(probe.corrupted.tolist(), length)
    key_values = _resize_left(stack_kv_cache(cache), length, dim=-2)
    try:
        return all(
            probe.matches_corrupted(next_token_logits(probe.model, tokens, prefix_cache))
            for prefix_cache in (None, build_kv_cache(key_values, length - 2))
        )
    except Exception:  # A model may reject the attention mask, or the derived positions.
        return False


def iter_packed_indices(
    model: TransformerBridge, shapes: Sequence[Sequence[int]], max_tokens: int
) -> Iterator[list[int]]:
    """Yield the indices of consecutive batches that can be combined into one.

    Args:
        model: The model. Unless it supports padding, only batches of one length are combined.
        shapes: The (prompt count, length) of each batch.
        max_tokens: The size limit of a combined batch, including its padding.
    """
    indices: list[int] = []
    for index in range(len(shapes)):
        counts, lengths = zip(*(shapes[member] for member in [*indices, index]), strict=True)
        fits = sum(counts) * max(lengths) <= max_tokens
        if indices and not (fits and (len(set(lengths)) == 1 or supports_padding(model))):
            yield indices
            indices = []
        indices.append(index)
    if indices:
        yield indices


def pad_prompts(prompts: Sequence[Sequence[int]], length: int) -> Int[Tensor, "batch length"]:
    """Stack `prompts`, each preceded by enough `PADDING_TOKEN`s to reach `length`."""
    return torch.tensor([[*[PADDING_TOKEN] * (length - len(row)), *row] for row in prompts])


def stack_rows(rows: Sequence[tuple[Activations, int]], length: int) -> Activations:
    """Assemble a batch of ablation values from (earlier batch, row index) pairs.

    Each row's padding is extended or cropped to give it `length` positions.
    """
    activations = {
        name: torch.stack([_resize_left(batch[name][index], length) for batch, index in rows])
        for name in rows[0][0]
    }
    tokens = []
    key_values = []
    for batch, index in rows:
        if not isinstance(batch, RecordedActivations):
            return activations
        tokens.append(_resize_left(batch.tokens[index], length, value=PADDING_TOKEN))
        key_values.append(_resize_left(batch.key_values[index], length, dim=-2))
    return RecordedActivations(activations, torch.stack(tokens), torch.stack(key_values))


def _resize_left(values: Tensor, length: int, dim: int = 0, value: int = 0) -> Tensor:
    """Pad with `value`, or crop, at the start of the axis `dim`, so that it has `length`."""
    values = values.movedim(dim, -1)
    return pad(values, (length - values.shape[-1], 0), value=value).movedim(-1, dim)
