"""Ablate components while the model runs on any text, as in `model.generate`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.evaluation.patching import parse_sources
from ibc_lite.graph import Activations, Graph
from ibc_lite.hooks import mix_activations, split_source_gates
from ibc_lite.model.compatibility import require_supported_model
from ibc_lite.model.forward import Hook, record, use_hooks
from ibc_lite.model.freezing import frozen
from ibc_lite.tasks.task import Task, require_task
from ibc_lite.utils.progress import PROGRESS_DELAY_SECONDS, show_progress_bar
from ibc_lite.utils.validation import require_choice


@contextmanager
def ablate_components(
    model: TransformerBridge,
    components: str | Iterable[str],
    ablation: str = "zero",
    task: Task | None = None,
) -> Iterator[None]:
    """Ablate heads and MLPs at every position, in every forward pass inside the `with` block.

    Args:
        model: A TransformerLens model. Its weights are not modified.
        components: Names such as "a9.h9", "9.9" or "m0".
        ablation: "zero", or "mean" for the mean output over the tokens of `task`.
        task: The prompts for "mean". Their first tokens are excluded, as outliers.
    """
    graph = Graph.of(model)
    require_choice("ablation", ablation, ["zero", "mean"])
    require_supported_model(model, "node")
    sources = parse_sources(graph, components)
    means: Activations = {}
    if ablation == "mean":
        if task is None:
            raise ValueError("ablation='mean' needs prompts to average over. Pass task=.")
        means = _compute_mean_outputs(model, task)

    def apply_gate(h: Tensor, hook: HookPoint, name: str, gate: Tensor) -> Tensor:
        return mix_activations(h, means[name] if means else torch.zeros(()), gate)

    gates = torch.tensor([float(source not in sources) for source in graph.sources])
    hooks: list[Hook] = [
        (name, partial(apply_gate, name=name, gate=gate))
        for name, gate in split_source_gates(graph, gates.view(-1, 1, 1)).items()
        if not gate.all()
    ]
    with use_hooks(model, hooks):
        yield


def _compute_mean_outputs(model: TransformerBridge, task: Task) -> Activations:
    """Average each source's output over all positions but the first."""
    require_task(model, task)
    token_count = sum(task.lengths) - len(task)
    if token_count == 0:
        raise ValueError("ablation='mean' needs prompts of two or more tokens. Pass a longer one.")
    means: dict[str, Tensor] = {}
    with frozen(model), show_progress_bar("Averaging", delay=PROGRESS_DELAY_SECONDS) as advance:
        for batch in task.batches():
            for name, h in record(model, batch.tokens, "edge").items():
                means[name] = means.get(name, 0) + h[:, 1:].sum(dim=(0, 1)) / token_count
            advance(len(batch.rows) / len(task))
    return means
