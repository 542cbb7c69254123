"""Patch each layer at each token, or each head, and tabulate the effects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.evaluation.answer_metric import compute_answer_metric, supports_answer_metric
from ibc_lite.evaluation.cached_pass import CachedPass, Trial, TrialBatch
from ibc_lite.evaluation.evaluator import Evaluator, GateValues
from ibc_lite.evaluation.patching import Source, build_fully_ablated_gates, resolve_source_prompts
from ibc_lite.evaluation.reference_batch import ReferenceBatch
from ibc_lite.evaluation.results import Measurements
from ibc_lite.graph import Activations, Graph
from ibc_lite.hooks import build_gate_hook, gated_logits
from ibc_lite.model.forward import cache_activations, use_hooks
from ibc_lite.model.freezing import frozen
from ibc_lite.model.kv_cache import RecordedActivations
from ibc_lite.tasks.alignment import AlignedPrompts, select_aligned_prompts
from ibc_lite.tasks.task import Task, require_row, require_task
from ibc_lite.tasks.tokenization import to_token_strings
from ibc_lite.utils.progress import show_progress_bar
from ibc_lite.utils.validation import require_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COMPONENT_NAMES = {
    "residual": "the residual stream",
    "attention": "the attention layer",
    "mlp": "the MLP",
    "head": "one head",
}


@dataclass(frozen=True, eq=False)
class PatchSweep:
    """The result of `sweep_patches`. A notebook displays it as a heat map."""

    table: pd.DataFrame  # The fraction restored or lost, by layer and by position or head.
    component: str
    direction: str
    source_name: str
    metric_name: str
    tokens: list[str]  # Of the reference prompt.
    rows: list[int]  # The rows of the task that were patched, with the reference row first.

    def plot(self) -> "Figure":
        """Draw `table` as a heat map."""
        from ibc_lite.views.patch_sweep import plot_sweep

        return plot_sweep(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, bytes]:
        from ibc_lite.views.style import render_png

        return {"image/png": render_png(self.plot())}


def sweep_patches(
    model: TransformerBridge,
    task: Task,
    component: str = "residual",
    direction: str = "denoising",
    source: Source = None,
    row: int | None = None,
    *,
    progress: bool = True,
) -> PatchSweep:
    """Patch one site at a time, and return each effect as a fraction of the task's total effect.

    Args:
        model: A TransformerLens model. It is not modified.
        task: The prompts. Up to 32 that align with the reference prompt are patched.
        component: "residual" (the input of a layer), "attention" or "mlp", at each token; or
            "head", for each head at all tokens.
        direction: "denoising" gives the fraction restored, and "noising" the fraction lost.
        source: As in `patch`.
        row: The reference prompt, whose tokens are the columns. The default is the first row
            that has a source prompt.
        progress: Show a progress bar.
    """
    require_task(model, task)
    task = replace(task, model=model)
    require_choice("component", component, COMPONENT_NAMES)
    if component == "mlp" and not task.graph.mlps:
        raise ValueError(f"{task.graph} has no MLPs. Choose another component.")
    source_prompts, rows = resolve_source_prompts(task, source, direction)
    if row is not None:
        require_row(task, row)
        if row not in rows:
            raise ValueError(f"row={row} has no source prompt. Choose a row that has one.")
    aligned = select_aligned_prompts(task, rows[0] if row is None else row, rows)

    evaluator = Evaluator(
        model,
        task,
        "node",
        rows=aligned.rows,
        use_cache=True,
        use_token_gates=True,
        empty_gates=lambda batch: build_fully_ablated_gates(task.graph, batch.tokens.shape),
    )
    with frozen(model), show_progress_bar("Patching", progress) as advance:
        baselines = evaluator.get_baselines()
        if baselines.invalid_reason:
            raise ValueError(f"The effects cannot be normalized. {baselines.invalid_reason}")
        column_count = task.graph.n_heads if component == "head" else aligned.reference_length
        effects = torch.zeros(task.graph.n_layers * column_count).double()
        for reference in evaluator.select_source(source_prompts).iter_references():
            for cells, changes, fraction in _iter_effects(evaluator, reference, aligned, component):
                effects.index_add_(0, torch.tensor(cells), changes)
                advance(fraction * len(reference.batch.rows) / len(aligned.rows))

    # A position's mean is over the prompts that have a match for it.
    position_maps = aligned.position_maps.values()
    counts = [
        sum(component == "head" or column in position_map for position_map in position_maps)
        for column in range(column_count)
    ]
    mean_effects = effects.view(-1, column_count) / torch.tensor(counts)
    if direction == "noising":
        mean_effects = 0 - mean_effects
    table = pd.DataFrame((mean_effects / baselines.compute_total_effects(task).mean()).numpy())
    return PatchSweep(
        table=table.rename_axis(
            index="layer", columns="head" if component == "head" else "position"
        ),
        component=component,
        direction=direction,
        source_name=source_prompts.name if source_prompts else evaluator.ablation.name,
        metric_name=task.metric_name if task.has_metric else "KL",
        tokens=to_token_strings(model, task.tokens[aligned.reference_row]),
        rows=aligned.rows,
    )


@torch.no_grad()
def _iter_effects(
    evaluator: Evaluator, reference: ReferenceBatch, aligned: AlignedPrompts, component: str
) -> Iterator[tuple[list[int], Float[Tensor, " trial"], float]]:
    """Yield, for each pass: its table cells, their changes in performance, and its progress."""
    model = evaluator.model
    task = evaluator.task
    graph = evaluator.graph
    rows, tokens = reference.batch
    open_gates = torch.ones(graph.size("node"))

    def measure_performance(
        run_pass: Callable[[], Tensor], indices: list[int]
    ) -> Float[Tensor, " trial"]:
        trial_rows = [rows[index] for index in indices]
        if supports_answer_metric(task):
            return compute_answer_metric(task, trial_rows, run_pass).cpu().double()
        model_logits = reference.model_logits[indices]
        measurements = Measurements.from_logits(task, trial_rows, run_pass(), model_logits)
        return measurements.get_performance(task)

    cached_pass = CachedPass(model, reference, GateValues("node", open_gates))
    measurements = Measurements.from_logits(task, rows, cached_pass.logits, reference.model_logits)
    unpatched = measurements.get_performance(task)
    residuals = _record_ablated_residuals(model, reference) if component == "residual" else {}
    trials = list(_iter_trials(graph, reference, aligned.pad_to(tokens.shape[1]), component))
    for trial_batch in cached_pass.iter_trial_batches(trials):
        indices = trial_batch.batch_indices
        site_gates = _build_site_gates(graph, trial_batch, tokens.shape[1], component)
        if component == "residual":
            gates = GateValues("node", open_gates)
            hooks = [
                build_gate_hook(name, gate[..., None], {name: h[indices, trial_batch.position :]})
                for (name, h), gate in zip(residuals.items(), site_gates, strict=True)
                if not gate.all()
            ]
        else:
            gates = GateValues("node", open_gates, site_gates)
            hooks = []
        run_pass = partial(cached_pass.run_trials, trial_batch, gates)
        with use_hooks(model, hooks):
            patched = measure_performance(run_pass, indices)
        cells = [trial.patch_index for trial in trial_batch.trials]
        yield cells, patched - unpatched[indices], len(cells) / len(trials)


def _iter_trials(
    graph: Graph, reference: ReferenceBatch, aligned: AlignedPrompts, component: str
) -> Iterator[Trial]:
    """Yield a trial for each prompt and table cell, except where the patch changes nothing."""
    rows, tokens = reference.batch
    first_differences = [0] * len(rows)
    if isinstance(reference.ablation_values, RecordedActivations):
        first_differences = (tokens != reference.ablation_values.tokens).int().argmax(-1).tolist()
    column_count = graph.n_heads if component == "head" else aligned.reference_length
    for index, (row, first_difference) in enumerate(zip(rows, first_differences, strict=True)):
        for cell, (layer, column) in enumerate(product(range(graph.n_layers), range(column_count))):
            if component == "head":
                yield Trial(first_difference, layer, index, cell)
            elif (position := aligned.position_maps[row].get(column, -1)) >= first_difference:
                yield Trial(position, layer, index, cell)


def _build_site_gates(
    graph: Graph, trial_batch: TrialBatch, length: int, component: str
) -> Float[Tensor, "site trial pos"]:
    """Close each trial's gate. The sites are the layers' inputs, or else `graph.sources`."""
    site_count = graph.n_layers if component == "residual" else len(graph.sources)
    gates = torch.ones(site_count, len(trial_batch.trials), length)
    for index, (position, layer, _, cell) in enumerate(trial_batch.trials):
        first_head = graph.sources.index(f"a{layer}.h0")
        mlp = first_head + graph.n_heads
        match component:
            case "residual":
                gates[layer, index, position] = 0
            case "attention":
                gates[first_head:mlp, index, position] = 0
            case "mlp":
                gates[mlp, index, position] = 0
            case "head":
                gates[first_head + cell % graph.n_heads, index] = 0
    return gates[..., trial_batch.position :]


def _record_ablated_residuals(model: TransformerBridge, reference: ReferenceBatch) -> Activations:
    """Return the input of each layer in the run that the ablation values come from."""
    graph = Graph.get_cached(model)
    tokens = reference.batch.tokens
    gates = build_fully_ablated_gates(graph, tokens.shape)
    hook_names = [f"blocks.{layer}.hook_in" for layer in range(graph.n_layers)]
    with cache_activations(model, hook_names) as residuals:
        gated_logits(model, tokens, dict(reference.ablation_values), *gates)
    # The first layer's input is the embedding, which was cached before its gate replaced it.
    return {**residuals, hook_names[0]: reference.ablation_values[hook_names[0]]}
