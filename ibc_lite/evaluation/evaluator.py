"""Evaluate a circuit: ablate all other components, and compare the output with the model's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.ablation.registry import AblationSpec, resolve_ablation
from ibc_lite.circuit import Circuit
from ibc_lite.discovery.run import Run, require_run
from ibc_lite.evaluation.reference_batch import ReferenceBatch, combine_inputs, rebatch_references
from ibc_lite.evaluation.results import Baselines, Evaluation, Measurements, find_invalid_reason
from ibc_lite.evaluation.skipping import skip_closed_components, supports_skipping
from ibc_lite.graph import Activations, Graph, Level
from ibc_lite.hooks import TokenGates, gated_logits
from ibc_lite.model.compatibility import require_supported_model
from ibc_lite.model.forward import next_token_logits
from ibc_lite.model.freezing import frozen
from ibc_lite.model.kv_cache import build_prefix_cache, record_with_kv_cache
from ibc_lite.model.memory import get_max_batch_tokens, require_memory
from ibc_lite.model.padding import iter_packed_indices, pad_prompts
from ibc_lite.tasks.task import Batch, Task, require_task
from ibc_lite.tasks.tokenization import Tokens
from ibc_lite.utils.progress import PROGRESS_DELAY_SECONDS, show_progress_bar
from ibc_lite.utils.validation import require_instance, require_sequence

MAX_CACHED_TOKENS = 4096  # Larger tasks recompute their ablation values, to bound the memory.
# `find_small_k` bisects these sizes for the target faithfulness, on a sample of the prompts.
CANDIDATE_SIZES = {
    "node": [1, 2, 3, 5, 8, 12, 16, 20, 26, 29, 36, 48],
    "edge": [3, 5, 10, 20, 30, 50, 75, 100, 150, 200, 300, 500, 700, 1000],
}
TARGET_FAITHFULNESS = 0.85
MAX_SEARCH_TOKENS = 250
MIN_SEARCH_PROMPTS = 8


class GateValues(NamedTuple):
    """The arguments of `gated_logits` that define a circuit or a patch."""

    level: Level
    gates: Float[Tensor, "gate ..."]
    token_gates: TokenGates | None = None


class SourcePrompts(NamedTuple):
    """The prompts that take the place of the task's ablation in an interchange intervention."""

    name: str
    tokens: Sequence[Tokens | None]  # For each row of the task.
    is_denoising: bool = False  # If so, they are run, and the clean prompts are patched in.


type GateFunction = Callable[[Batch], GateValues]  # The batch may be padded on the left.


class BatchMeasurements(NamedTuple):
    """The measurements of one batch, before they are put in the order of the task's rows."""

    rows: list[int]
    circuits: list[Measurements]  # One for each gate function.
    baselines: list[Measurements]  # [full, empty], or [] if the evaluator already has them.


class Evaluator:
    """Evaluates circuits of one level on a task, always in float32."""

    def __init__(
        self,
        model: TransformerBridge,
        task: Task,
        level: Level,
        ablation: AblationSpec = None,
        *,
        rows: Iterable[int] | None = None,
        use_cache: bool = False,
        use_token_gates: bool = False,
        empty_gates: GateFunction | None = None,
    ) -> None:
        """Validate the job. No prompt is run until a measurement is requested.

        Args:
            model: The model to evaluate.
            task: The prompts. Ablations that resample draw from all of them.
            level: "node" or "edge".
            ablation: As in `evaluate`.
            rows: The rows to evaluate. The default is all rows.
            use_cache: Cache the reference batches, so that a later circuit takes one pass.
            use_token_gates: Also compute the ablation values of the embedding and the MLPs,
                which token gates require.
            empty_gates: The gates at which faithfulness is 0. The default closes all gates.
        """
        require_task(model, task)
        self.model = model
        self.task = task
        self.level = level
        self.graph = Graph.get_cached(model)
        self.rows = list(range(len(task)) if rows is None else rows)
        self.subset = task.take(self.rows)
        self.ablation = resolve_ablation(ablation, task, "ablation")
        self._ablation_spec = ablation
        self._ablation_level: Level = "edge" if use_token_gates else level
        self._empty_gates = empty_gates or self._build_closed_gates
        self._use_cache = use_cache and sum(self.subset.lengths) <= MAX_CACHED_TOKENS
        self._cached_references: list[ReferenceBatch] = []
        self._baselines: Baselines | None = None
        self._source: SourcePrompts | None = None

        statistics = self.ablation.uses_statistics
        require_memory(
            model, self._ablation_level, torch.float32, task.lengths, statistics=statistics
        )
        require_supported_model(model, level, use_token_gates=use_token_gates)

    def select_rows(self, rows: Iterable[int]) -> "Evaluator":
        """Return a caching evaluator with the same settings for other rows of the task.

        A subset of the measured rows reuses their passes. It also keeps their `invalid_reason`,
        which it may be too small to decide.
        """
        evaluator = Evaluator(
            self.model,
            self.task,
            self.level,
            self._ablation_spec,
            rows=rows,
            use_cache=True,
            use_token_gates=self._ablation_level == "edge",
        )
        if self._baselines and set(evaluator.rows) <= set(self.rows):
            indices = list(map(self.rows.index, evaluator.rows))
            full, empty, invalid_reason = self._baselines
            evaluator._baselines = Baselines(
                full.take(indices), empty.take(indices), invalid_reason
            )
            evaluator._cached_references = rebatch_references(
                self.model,
                self._cached_references,
                evaluator.rows,
                get_max_batch_tokens(self.model),
            )
        return evaluator

    def select_source(self, source: SourcePrompts | None) -> "Evaluator":
        """Return an evaluator with the same baselines that patches from `source`, if given."""
        if source is None:
            return self
        self.get_baselines(progress=True)
        evaluator = copy(self)
        evaluator._source = source
        evaluator._cached_references = []
        return evaluator

    def evaluate_circuits(
        self, circuits: Sequence[Circuit], *, progress: bool = True
    ) -> list[Evaluation]:
        """Return one evaluation for each circuit."""
        return list(map(self.summarize, self.measure_circuits(circuits, progress=progress)))

    def measure_circuits(
        self, circuits: Sequence[Circuit], *, progress: bool = True
    ) -> list[Measurements]:
        """Return the per-prompt measurements of each circuit."""
        for circuit in circuits:
            circuit.graph.require_match(self.graph, "circuit")
        return self.measure_gates(list(map(create_gate_function, circuits)), progress=progress)

    def measure_gates(
        self, gate_functions: Sequence[GateFunction], *, progress: bool = True
    ) -> list[Measurements]:
        """Return the per-prompt measurements under each gate function."""
        batches = []
        progress_bar = show_progress_bar("Evaluating", progress, PROGRESS_DELAY_SECONDS)
        with frozen(self.model), progress_bar as advance:
            for reference in self.iter_references():
                # Computing the reference batch counts as one pass.
                fraction = len(reference.batch.rows) / len(self.rows) / (1 + len(gate_functions))
                advance(fraction)
                on_pass = partial(advance, fraction)
                batches.append(self.measure_batch(reference, gate_functions, on_pass))
        return self.combine_batches(batches)

    def get_baselines(self, *, progress: bool = False) -> Baselines:
        """Return the baselines. Any earlier measurement computed them in its own pass."""
        if self._baselines is None:
            self.measure_gates([], progress=progress)
        assert self._baselines is not None
        return self._baselines

    def summarize(
        self, measurements: Measurements, unpatched: Measurements | None = None
    ) -> Evaluation:
        """Average `measurements`. The effect is relative to `unpatched`, by default the model."""
        return Evaluation.from_measurements(
            self.subset, measurements, self.get_baselines(), self.ablation.name, unpatched
        )

    @torch.no_grad()
    def iter_references(self) -> Iterator[ReferenceBatch]:
        """Yield each batch with its ablation values and model logits. Call inside `frozen`."""
        if self._cached_references:
            yield from self._cached_references
            return
        prepare_batch = self._create_batch_function()
        batches = [
            Batch([self.rows[index] for index in indices], tokens)
            for indices, tokens in self.subset.batches()
        ]
        shapes = [batch.tokens.shape for batch in batches]
        references = []
        for indices in iter_packed_indices(self.model, shapes, get_max_batch_tokens(self.model)):
            # An ablation takes prompts of one length, so the batches are combined only after it.
            inputs = [prepare_batch(batches[index]) for index in indices]
            batch, ablation_values = combine_inputs(inputs)
            clean_prompts = [self.task.tokens[row] for row in batch.rows]
            tokens = pad_prompts(clean_prompts, batch.tokens.shape[1])
            prefix_cache = build_prefix_cache(tokens, ablation_values)
            model_logits = next_token_logits(self.model, tokens, prefix_cache)
            reference = ReferenceBatch(batch, ablation_values, model_logits)
            if self._use_cache:
                references.append(reference)
            yield reference
        self._cached_references = references

    def _create_batch_function(self) -> Callable[[Batch], tuple[Batch, Activations]]:
        """Return a function from a clean batch to the batch to run and its ablation values."""
        source = self._source
        if source is None:
            noise = self.ablation.create_evaluation_noise(
                self.model, self.task, self._ablation_level, 0
            )
            return lambda batch: (batch, noise(batch))

        def prepare_interchange(batch: Batch) -> tuple[Batch, Activations]:
            source_batch = Batch(
                batch.rows, torch.tensor([source.tokens[row] for row in batch.rows])
            )
            if source.is_denoising:
                return source_batch, record_with_kv_cache(
                    self.model, batch.tokens, self._ablation_level
                )
            return batch, record_with_kv_cache(
                self.model, source_batch.tokens, self._ablation_level
            )

        return prepare_interchange

    @torch.no_grad()
    def measure_batch(
        self,
        reference: ReferenceBatch,
        gate_functions: Sequence[GateFunction],
        on_pass: Callable[[], object] = lambda: None,
    ) -> BatchMeasurements:
        """Measure one batch, and its baselines if they are not cached. Call inside `frozen`.

        Args:
            reference: A batch from `iter_references`.
            gate_functions: One function for each circuit or patch.
            on_pass: Called after each of their forward passes, to report progress.
        """
        batch, ablation_values, model_logits = reference
        can_skip = supports_skipping(self.model)

        def run_gates(gate_function: GateFunction) -> Measurements:
            gates = gate_function(batch)
            with skip_closed_components(self.model, *gates) if can_skip else nullcontext():
                logits = gated_logits(self.model, batch.tokens, ablation_values, *gates)
            return Measurements.from_logits(self.task, batch.rows, logits, model_logits)

        circuits = []
        for gate_function in gate_functions:
            circuits.append(run_gates(gate_function))
            on_pass()
        baselines = []
        if self._baselines is None:
            full = Measurements.from_logits(self.task, batch.rows, model_logits, model_logits)
            baselines = [full, run_gates(self._empty_gates)]
        return BatchMeasurements(batch.rows, circuits, baselines)

    def combine_batches(self, batches: Sequence[BatchMeasurements]) -> list[Measurements]:
        """Join the results of `measure_batch` in the order of `rows`, and cache the baselines."""
        measured_rows = [row for batch in batches for row in batch.rows]
        row_indices = {row: index for index, row in enumerate(measured_rows)}
        order = [row_indices[row] for row in self.rows]

        def join_columns(table: list[list[Measurements]]) -> list[Measurements]:
            columns = zip(*table, strict=True)
            return [Measurements.concatenate(column).take(order) for column in columns]

        if self._baselines is None:
            full, empty = join_columns([batch.baselines for batch in batches])
            invalid_reason = find_invalid_reason(self.subset, full, empty, self.ablation.name)
            self._baselines = Baselines(full, empty, invalid_reason)
        return join_columns([batch.circuits for batch in batches])

    def _build_closed_gates(self, batch: Batch) -> GateValues:
        return GateValues(self.level, torch.zeros(self.graph.size(self.level)))


def create_gate_function(circuit: Circuit) -> GateFunction:
    """Return a function that gives the circuit's gates for any batch."""
    return lambda batch: GateValues(circuit.level, circuit.gates())


def evaluate(
    model: TransformerBridge, task: Task, circuit: Circuit, ablation: AblationSpec = None
) -> Evaluation:
    """Run the model with everything outside the circuit ablated, and compare it with the model.

    Args:
        model: A TransformerLens model. It is not modified.
        task: The prompts, ideally not those that the circuit was discovered on.
        circuit: The heads or edges to keep. With heads, all MLPs are kept too.
        ablation: The activations that ablated components output: those of the "corrupted" prompt
            (the default if the task has any), of a "shuffled" prompt (the default otherwise), the
            other prompts' "mean", "gaussian" noise, "zero", or a function like `noise.mean`.
    """
    require_instance("circuit", circuit, Circuit, "run.circuit(k)")
    return Evaluator(model, task, circuit.level, ablation).evaluate_circuits([circuit])[0]


def compare(
    model: TransformerBridge,
    task: Task,
    runs: Mapping[str, Run],
    ks: Iterable[int],
    ablation: AblationSpec = None,
) -> pd.DataFrame:
    """Evaluate the top-k circuits of several runs, and return a row for each run and k.

    Args:
        model: A TransformerLens model. It is not modified.
        task: The prompts.
        runs: Runs of one level, by the name to show for each.
        ks: The circuit sizes.
        ablation: As in `evaluate`.
    """
    require_instance("runs", runs, Mapping, "{'a name': run, ...}")
    for name, run in runs.items():
        require_run(f"runs[{name!r}]", run)
    require_sequence("ks", ks)
    levels = {run.level for run in runs.values()}
    if len(levels) != 1:
        raise ValueError(
            f"runs must hold one or more runs of the same level, got the levels {sorted(levels)}."
        )
    named_circuits = [(name, run.circuit(k)) for k in ks for name, run in runs.items()]
    evaluator = Evaluator(model, task, levels.pop(), ablation)
    evaluations = evaluator.evaluate_circuits([circuit for _, circuit in named_circuits])
    rows = [(name, circuit.level, len(circuit)) for name, circuit in named_circuits]
    table = pd.DataFrame(rows, columns=["run", "level", "k"])
    return table.join(build_evaluation_table(evaluations))


def build_evaluation_table(evaluations: Iterable[Evaluation]) -> pd.DataFrame:
    """Return a row for each evaluation. `low` and `high` bound the faithfulness's interval."""
    rows = [
        (result.kl, result.metric, result.faithfulness, result.accuracy, *result.interval)
        for result in evaluations
    ]
    return pd.DataFrame(rows, columns=["kl", "metric", "faithfulness", "accuracy", "low", "high"])


def find_small_k(
    model: TransformerBridge, train: Task, run: Run, ablation: AblationSpec = None
) -> int:
    """Bisect `CANDIDATE_SIZES` for a small circuit that reaches `TARGET_FAITHFULNESS`.

    Args:
        model: The model of the run.
        train: The training prompts, so that the choice of k does not use the test set.
        run: The scores from which circuits are selected.
        ablation: As in `evaluate`.
    """
    sample = max(
        train.sample(max_tokens=MAX_SEARCH_TOKENS), train.sample(MIN_SEARCH_PROMPTS), key=len
    )
    evaluator = Evaluator(model, sample, run.level, ablation, use_cache=True)
    sizes = CANDIDATE_SIZES[run.level]
    while len(sizes) > 1:
        middle = (len(sizes) - 1) // 2
        (result,) = evaluator.evaluate_circuits([run.circuit(sizes[middle])], progress=False)
        if result.can_tell:
            reaches_target = result.faithfulness >= TARGET_FAITHFULNESS
        else:  # Faithfulness is undefined, so apply the target to the reduction in KL.
            reaches_target = result.kl <= (1 - TARGET_FAITHFULNESS) * result.empty_kl
        sizes = sizes[: middle + 1] if reaches_target else sizes[middle + 1 :]
    return min(sizes[0], len(run.values))
