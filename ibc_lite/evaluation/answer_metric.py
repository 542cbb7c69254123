"""Compute a metric from the answers' logits alone, without unembedding the whole vocabulary.

For a patch of the last token, the full unembedding costs more than the layers that run.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ibc_lite.model.freezing import override_forward
from ibc_lite.tasks.metrics import log_odds, logit_diff
from ibc_lite.tasks.task import Task


def supports_answer_metric(task: Task) -> bool:
    """Return whether the metric reads only the answers' logits, and no custom hook changes them."""
    has_custom_hook = task.model.unembed.hook_out.has_hooks()
    return bool(task.wrong_tokens) and task.metric in (logit_diff, log_odds) and not has_custom_hook


def compute_answer_metric(
    task: Task, rows: list[int], run_pass: Callable[[], Tensor]
) -> Float[Tensor, " batch"]:
    """Return the metric of one forward pass, if `supports_answer_metric(task)` holds.

    Args:
        task: The task, whose model `run_pass` runs.
        rows: The row of each prompt in the pass.
        run_pass: Runs the pass, and returns its next-token logits.
    """
    unembed = task.model.unembed
    masks = torch.stack(task.build_answer_masks(unembed.b_U.expand(len(rows), -1), rows))
    tokens = masks.any(dim=(0, 1)).nonzero().flatten()

    def unembed_answers(residual: Tensor) -> Tensor:
        logits: Tensor = unembed.hook_in(residual) @ unembed.W_U[:, tokens] + unembed.b_U[tokens]
        return logits

    with override_forward(unembed, unembed_answers):
        return task.metric(run_pass(), *masks[..., tokens])
