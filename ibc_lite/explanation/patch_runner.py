"""Run a circuit on aligned prompts, with and without patches of its groups and links."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ibc_lite.circuit import Circuit
from ibc_lite.evaluation.answer_metric import compute_answer_metric, supports_answer_metric
from ibc_lite.evaluation.cached_pass import CachedPass, Trial, TrialBatch, slice_activations
from ibc_lite.evaluation.evaluator import (
    Evaluator,
    GateFunction,
    GateValues,
)
from ibc_lite.evaluation.patching import build_token_gates, close_gates
from ibc_lite.evaluation.reference_batch import ReferenceBatch, rebatch_references
from ibc_lite.evaluation.results import Measurements
from ibc_lite.evaluation.statistics import Interval, bootstrap_ratio_interval
from ibc_lite.explanation.link_patching import LinkTarget, run_link_trials
from ibc_lite.graph import Activations, get_layer
from ibc_lite.model.forward import record
from ibc_lite.model.memory import get_max_batch_tokens
from ibc_lite.model.padding import pad_prompts
from ibc_lite.tasks.alignment import MAX_ANALYSIS_PROMPTS, AlignedPrompts, align_positions
from ibc_lite.tasks.task import Batch
from ibc_lite.tasks.tokenization import shuffle_rows_by_content
from ibc_lite.utils.progress import ProgressGenerator

# Patched passes can combine only the prompts of one cached pass. It has no gradients, so it can
# hold this many times the tokens of an ordinary batch.
CACHED_BATCH_FACTOR = 4

type RowValues = dict[int, float]  # A measurement on each prompt, by row.


def select_reference_row(evaluator: Evaluator, measurements: Measurements) -> int:
    """Return the row of a typical prompt, given the circuit's `measurements` on each prompt.

    In order of priority: the model and the circuit are correct on it, enough prompts align with
    it, their top-1 predictions are correct, and the circuit's performance is near its median.
    """
    task = evaluator.subset
    full = evaluator.get_baselines().full
    performance = measurements.get_performance(task)
    correct_counts = (full.is_correct + measurements.is_correct).nan_to_num().tolist()
    top_1_counts = (full.is_top_1 + measurements.is_top_1).nan_to_num().tolist()
    distances = (performance - performance.median()).abs().tolist()

    def compute_priority(row: int) -> tuple[float, int, float, float]:
        position_maps = filter(None, map(partial(align_positions, task, row), range(len(task))))
        analysis_count = len(list(islice(position_maps, MAX_ANALYSIS_PROMPTS)))
        return correct_counts[row], analysis_count, top_1_counts[row], -distances[row]

    return evaluator.rows[max(shuffle_rows_by_content(task.tokens), key=compute_priority)]


def iter_measurements(
    evaluator: Evaluator, gate_functions: Sequence[GateFunction]
) -> ProgressGenerator[list[Measurements]]:
    """Compute `evaluator.measure_gates`, yielding before each batch. Call inside `frozen`."""
    batches = []
    for reference in evaluator.iter_references():
        yield len(reference.batch.rows) / len(evaluator.rows)
        batches.append(evaluator.measure_batch(reference, gate_functions))
    return evaluator.combine_batches(batches)


class Patch(NamedTuple):
    """An ablation of `components` at one position of the reference prompt, and at its matches."""

    components: Sequence[str]
    position: int
    target: LinkTarget | None = None  # If given, only the paths into it are ablated.
    variable: str = ""  # If given, its counterfactuals supply the ablation values.


@dataclass
class PatchResult:
    """The patched circuit's measurements, on each prompt to which the patch applies."""

    decreases: RowValues = field(default_factory=dict)  # The decrease in performance.
    # These two may be empty for a patch with a `target` or a `variable`.
    kl: list[float] = field(default_factory=list)
    metric: list[float] = field(default_factory=list)
    # For a link: the mean attention of the target's heads, on each prompt that has their position.
    attention: list[Float[Tensor, " key"]] = field(default_factory=list)
    effect: float = 0  # The mean decrease in faithfulness.


class PatchRunner:
    """Patches one circuit on aligned prompts. Use inside `frozen`, after `iter_unpatched_run`."""

    def __init__(
        self, task_evaluator: Evaluator, circuit: Circuit, prompts: AlignedPrompts
    ) -> None:
        """Prepare the runner. No prompt is run yet.

        Args:
            task_evaluator: An evaluator with token gates. Its baselines scale all effects.
            circuit: The circuit to patch.
            prompts: The rows of the evaluator's task on which to patch.
        """
        self.model = task_evaluator.model
        self.task = task_evaluator.task
        self.graph = task_evaluator.graph
        self.circuit = circuit
        self.prompts = prompts
        self.task_evaluator = task_evaluator
        self.aligned_evaluator = task_evaluator
        if set(prompts) != set(task_evaluator.rows):
            self.aligned_evaluator = task_evaluator.select_rows(prompts)
        # The task's mean of full minus empty performance. Effects are fractions of it.
        self.total_effect = torch.nan
        self._total_effects: RowValues = {}
        self._unpatched_performance: RowValues = {}
        self._cached_passes: list[CachedPass] = []

    def create_full_model_runner(self) -> "PatchRunner":
        """Return a runner for the circuit of all heads, on the analysis prompts."""
        position_maps = {row: self.prompts.position_maps[row] for row in self.prompts.analysis_rows}
        return PatchRunner(
            self.task_evaluator,
            Circuit.from_components(self.model, self.graph.heads),
            AlignedPrompts(position_maps, self.prompts.reference_length),
        )

    def select_analysis_batches(self) -> list[ReferenceBatch]:
        """Return the analysis prompts in batches."""
        references = [cached_pass.reference for cached_pass in self._cached_passes]
        # Their passes compute gradients, and the explorer handles no input during a pass.
        max_tokens = get_max_batch_tokens(self.model) // 2
        return rebatch_references(self.model, references, self.prompts.analysis_rows, max_tokens)

    @torch.no_grad()
    def iter_unpatched_run(self) -> ProgressGenerator[None]:
        """Measure the unpatched circuit, and cache the passes from which patched passes resume."""
        evaluator = self.aligned_evaluator
        yield from iter_measurements(evaluator, [])
        task_baselines = self.task_evaluator.get_baselines()
        if not task_baselines.invalid_reason:
            self.total_effect = task_baselines.compute_total_effects(self.task).mean().item()
        total_effects = evaluator.get_baselines().compute_total_effects(self.task).tolist()
        self._total_effects.update(zip(evaluator.rows, total_effects, strict=True))

        gates = GateValues(self.circuit.level, self.circuit.gates())
        max_tokens = CACHED_BATCH_FACTOR * get_max_batch_tokens(self.model)
        references = evaluator.iter_references()
        for reference in rebatch_references(self.model, references, evaluator.rows, max_tokens):
            rows = reference.batch.rows
            yield len(rows) / len(evaluator.rows)
            cached_pass = CachedPass(self.model, reference, gates)
            measurements = Measurements.from_logits(
                self.task, rows, cached_pass.logits, reference.model_logits
            )
            performance = measurements.get_performance(self.task).tolist()
            self._unpatched_performance.update(zip(rows, performance, strict=True))
            self._cached_passes.append(cached_pass)

    def compute_effect(self, decreases: RowValues) -> float:
        """Convert decreases in performance to the mean decrease in faithfulness, or 0 if none."""
        return fmean(decreases.values()) / fmean(self._get_scales(decreases)) if decreases else 0

    def compute_interval(self, decreases: RowValues) -> Interval:
        """Return the 95% interval of `compute_effect`, or NaN for under 8 distinct prompts."""
        values = torch.tensor([list(decreases.values()), self._get_scales(decreases)])
        return bootstrap_ratio_interval(self.task.take(list(decreases)), *values)

    def _get_scales(self, rows: Collection[int]) -> list[float]:
        """Return each row's term in the denominator of an effect."""
        # The total effect on the same prompts cancels much of the sampling noise. The lower bound
        # keeps the denominator away from 0.
        total_effects = [self._total_effects[row] for row in rows]
        return max(total_effects, [self.total_effect / 2] * len(rows), key=sum)

    @torch.no_grad()
    def iter_patch_results(
        self, patches: Sequence[Patch], rows: Sequence[int]
    ) -> ProgressGenerator[list[PatchResult]]:
        """Apply each patch separately on `rows`. All patches must set the same optional fields."""
        results = [PatchResult() for _ in patches]
        for cached_pass in self._cached_passes:
            batch_rows, tokens = cached_pass.reference.batch
            trials = list(self._iter_trials(patches, cached_pass.reference.batch, rows))
            counterfactuals = {
                trial: prompt
                for trial in trials
                if (name := patches[trial.patch_index].variable)
                and (prompt := self.task.counterfactual_tokens[name][batch_rows[trial.batch_index]])
            }
            sources = list(dict.fromkeys(counterfactuals.values()))
            source_values: Activations = {}
            if sources:
                yield 0
                source_values = record(self.model, pad_prompts(sources, tokens.shape[1]), "edge")
            for trial_batch in cached_pass.iter_trial_batches(trials):
                yield len(trial_batch.trials) / len(rows) / len(patches)
                values = None
                if sources:
                    indices = [sources.index(counterfactuals[key]) for key in trial_batch.trials]
                    values = slice_activations(source_values, indices, trial_batch.position)
                self._run_trials(cached_pass, trial_batch, patches, values, results)
        for result in results:
            result.effect = self.compute_effect(result.decreases)
        return results

    def _iter_trials(
        self, patches: Sequence[Patch], batch: Batch, rows: Sequence[int]
    ) -> Iterator[Trial]:
        """Yield a trial for each patch, and each of `rows` in a batch to which it applies."""
        prompts = self.prompts.pad_to(batch.tokens.shape[1])
        for patch_index, patch in enumerate(patches):
            # A link first changes the layer of its target, which for the logits is the last one.
            changed = patch.target or patch
            layer = min(map(get_layer, changed.components), default=self.graph.n_layers - 1)
            for batch_index, row in enumerate(batch.rows):
                position_map = prompts.position_maps[row]
                if patch.variable and not self.task.counterfactual_tokens[patch.variable][row]:
                    continue
                if row in rows and changed.position in position_map:
                    position = position_map[changed.position]
                    start = min(position, position_map.get(patch.position, position))
                    yield Trial(start, layer, batch_index, patch_index)

    def _run_trials(
        self,
        cached_pass: CachedPass,
        trial_batch: TrialBatch,
        patches: Sequence[Patch],
        ablation_values: Activations | None,
        results: list[PatchResult],
    ) -> None:
        """Run one patched pass, and add each trial's measurements to its patch's result."""
        trials, start, _ = trial_batch
        (batch_rows, tokens), _, model_logits = cached_pass.reference
        rows = [batch_rows[trial.batch_index] for trial in trials]
        prompts = self.prompts.pad_to(tokens.shape[1])
        shape = len(rows), tokens.shape[1] - start
        gates = build_token_gates(self.circuit, shape, per_edge=patches[0].target is not None)
        targets = []
        for index, trial in enumerate(trials):
            components, position, target, _ = patches[trial.patch_index]
            position_map = prompts.position_maps[rows[index]]
            # A prompt that lacks a link's source runs unpatched, and counts only for attention.
            offsets = [position_map[position] - start] if position in position_map else []
            close_gates(gates, self.graph, index, components, offsets, target and target.inputs)
            if target:
                targets.append(target._replace(position=position_map[target.position] - start))

        run_pass = partial(cached_pass.run_trials, trial_batch, gates, ablation_values)
        attention = torch.zeros(len(rows), tokens.shape[1])
        if targets:
            run_pass = partial(run_link_trials, cached_pass, trial_batch, gates, targets, attention)
        if (targets or ablation_values) and supports_answer_metric(self.task):
            performance = compute_answer_metric(self.task, rows, run_pass)
        else:
            model_logits = model_logits[trial_batch.batch_indices]
            patched = Measurements.from_logits(self.task, rows, run_pass(), model_logits)
            performance = patched.get_performance(self.task)
            for index, trial in enumerate(trials):
                results[trial.patch_index].kl.append(patched.kl[index].item())
                results[trial.patch_index].metric.append(patched.metric[index].item())

        for row, trial, value, pattern in zip(
            rows, trials, performance.tolist(), attention, strict=True
        ):
            result = results[trial.patch_index]
            result.attention.append(prompts.align_to_reference(row, pattern))
            if patches[trial.patch_index].position in prompts.position_maps[row]:
                result.decreases[row] = self._unpatched_performance[row] - value
