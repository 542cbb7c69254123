"""Run many patches of one batch, each from its first patched token and layer.

A patch cannot change an earlier token or an earlier layer. `CachedPass` therefore runs the batch
once without a patch, and each patched pass reads those activations from its caches.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import batched, groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformers import DynamicCache

from ibc_lite.evaluation.evaluator import GateValues
from ibc_lite.evaluation.reference_batch import ReferenceBatch
from ibc_lite.evaluation.skipping import skip_closed_components, supports_skipping
from ibc_lite.graph import Activations, Graph
from ibc_lite.hooks import gated_logits
from ibc_lite.model.block_cache import BlockOutputCache
from ibc_lite.model.forward import cache_activations
from ibc_lite.model.kv_cache import build_kv_cache, stack_kv_cache, supports_prefix_cache
from ibc_lite.model.memory import get_max_batch_tokens

# A pass has a fixed cost, for its weights and hooks, of about this fraction of a full batch's.
PASS_OVERHEAD_FRACTION = 1 / 6
# The memory of a token in the KV cache, relative to that of a token that is computed.
CACHED_TOKEN_WEIGHT = 0.25


class Trial(NamedTuple):
    """One patch of one prompt."""

    position: int  # The first position that the patch changes.
    layer: int  # The first layer that the patch changes.
    batch_index: int
    patch_index: int  # Identifies the patch to the caller.


class TrialBatch(NamedTuple):
    """Trials that share a forward pass, which starts at `position` and `layer`."""

    trials: Sequence[Trial]
    position: int
    layer: int

    @property
    def batch_indices(self) -> list[int]:
        """The index of each trial's prompt in the cached batch."""
        return [trial.batch_index for trial in self.trials]


def slice_activations(activations: Activations, indices: list[int], position: int) -> Activations:
    """Select part of a batch's activations.

    Args:
        activations: Tensors of the shape [batch, pos, ...], by hook name.
        indices: The prompts to select.
        position: The first position to select.
    """
    return {name: h[indices, position:] for name, h in activations.items()}


class CachedPass:
    """An unpatched gated pass, from which patched passes resume. Use it inside `frozen`."""

    @torch.no_grad()
    def __init__(
        self, model: TransformerBridge, reference: ReferenceBatch, gates: GateValues
    ) -> None:
        self.model = model
        self.reference = reference
        self.gates = gates
        self._can_resume = supports_prefix_cache(model)
        self._can_skip = supports_skipping(model)
        self._block_cache = BlockOutputCache(model)
        # An empty KV cache makes this pass compute, and so cache, every position.
        kv_cache = DynamicCache() if self._can_resume else None
        tokens = reference.batch.tokens
        hook_names = Graph.get_cached(model).get_source_hook_names("edge")
        # `outputs` holds each source's output, before its gate.
        with self._block_cache.record_pass(), cache_activations(model, hook_names) as self.outputs:
            self.logits = gated_logits(
                model, tokens, dict(reference.ablation_values), *gates, cache=kv_cache
            )
        self._key_values = None if kv_cache is None else stack_kv_cache(kv_cache)

    def iter_trial_batches(self, trials: Sequence[Trial]) -> Iterator[TrialBatch]:
        """Pack `trials` into passes. Neighbours share a pass where that is cheaper than two."""
        length = self.reference.batch.tokens.shape[1]
        max_tokens = get_max_batch_tokens(self.model)

        def build_batch(members: Sequence[Trial]) -> TrialBatch:
            if not self._can_resume:
                return TrialBatch(members, position=0, layer=0)
            return TrialBatch(members, members[0].position, min(trial.layer for trial in members))

        def estimate_cost(members: Sequence[Trial]) -> float:
            _, position, layer = build_batch(members)
            token_count = len(members) * (length - position) + PASS_OVERHEAD_FRACTION * max_tokens
            return token_count * (self.model.cfg.n_layers - layer)

        clusters: list[list[Trial]] = []
        for _, group in groupby(sorted(trials), key=lambda trial: (trial.position, trial.layer)):
            members = list(group)
            if clusters and (
                estimate_cost(clusters[-1] + members)
                <= estimate_cost(clusters[-1]) + estimate_cost(members)
            ):
                clusters[-1] += members
            else:
                clusters.append(members)

        for cluster in clusters:
            position = build_batch(cluster).position
            trial_tokens = length - position + CACHED_TOKEN_WEIGHT * position
            yield from map(
                build_batch, batched(cluster, max(1, int(max_tokens / trial_tokens)), strict=False)
            )

    @torch.no_grad()
    def run_trials(
        self, trial_batch: TrialBatch, gates: GateValues, ablation_values: Activations | None = None
    ) -> Float[Tensor, "trial vocab"]:
        """Return the logits of one patched pass.

        Args:
            trial_batch: One result of `iter_trial_batches`.
            gates: Gates whose batch axis has one entry for each trial.
            ablation_values: One entry for each trial, from `trial_batch.position` on. The default
                is the cached batch's, which is required unless the cached pass has all gates open.
        """
        _, position, layer = trial_batch
        indices = trial_batch.batch_indices
        if ablation_values is None:
            ablation_values = slice_activations(self.reference.ablation_values, indices, position)
        kv_cache = None
        if self._key_values is not None:
            kv_cache = build_kv_cache(self._key_values[indices], position)
        tokens = self.reference.batch.tokens[indices]
        with (
            self._block_cache.skip_blocks_below(layer, indices, position),
            skip_closed_components(self.model, *gates) if self._can_skip else nullcontext(),
        ):
            return gated_logits(self.model, tokens, ablation_values, *gates, cache=kv_cache)
