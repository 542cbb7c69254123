"""The inputs that every circuit on a batch shares: its ablation values and the model's logits."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.graph import Activations
from ibc_lite.model.forward import PADDING_TOKEN
from ibc_lite.model.padding import iter_packed_indices, pad_prompts, stack_rows
from ibc_lite.tasks.task import Batch


class ReferenceBatch(NamedTuple):
    """A batch, possibly padded on the left, with its ablation values and the model's logits."""

    batch: Batch
    ablation_values: Activations
    model_logits: Float[Tensor, "batch vocab"]


def combine_inputs(inputs: Sequence[tuple[Batch, Activations]]) -> tuple[Batch, Activations]:
    """Combine (batch, ablation values) pairs into one, padded to the longest batch's length."""
    if len(inputs) == 1:
        return inputs[0]
    rows = [row for batch, _ in inputs for row in batch.rows]
    prompts = [prompt for batch, _ in inputs for prompt in batch.tokens.tolist()]
    sources = [(values, index) for batch, values in inputs for index in range(len(batch.rows))]
    length = max(map(len, prompts))
    return Batch(rows, pad_prompts(prompts, length)), stack_rows(sources, length)


def rebatch_references(
    model: TransformerBridge,
    references: Iterable[ReferenceBatch],
    rows: Collection[int],
    max_tokens: int,
) -> list[ReferenceBatch]:
    """Select some prompts of existing batches, and pack them into as few batches as possible.

    Args:
        model: The model that will run the batches.
        references: The existing batches.
        rows: The rows to select.
        max_tokens: The size limit of a new batch, including its padding.
    """
    locations = {}
    prompts = {}
    for reference in references:
        for index, (row, tokens) in enumerate(zip(*reference.batch, strict=True)):
            if row in rows:
                locations[row] = reference, index
                prompts[row] = tokens[tokens != PADDING_TOKEN].tolist()

    sorted_rows = sorted(prompts, key=lambda row: len(prompts[row]))
    shapes = [(1, len(prompts[row])) for row in sorted_rows]
    batches = []
    for indices in iter_packed_indices(model, shapes, max_tokens):
        batch_rows = [sorted_rows[index] for index in indices]
        length = len(prompts[batch_rows[-1]])
        batch = Batch(batch_rows, pad_prompts([prompts[row] for row in batch_rows], length))
        sources = [locations[row] for row in batch_rows]
        values = stack_rows([(source.ablation_values, index) for source, index in sources], length)
        logits = torch.stack([source.model_logits[index] for source, index in sources])
        batches.append(ReferenceBatch(batch, values, logits))
    return batches
