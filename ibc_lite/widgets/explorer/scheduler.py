"""Computes the explorer's results in stages, and caches them.

Each stage is a generator that yields after every model pass, so it can be suspended while the
kernel handles user input. There is no worker thread, because the hooks modify a shared model.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from ibc_lite.circuit import Circuit
from ibc_lite.evaluation import Evaluation, Evaluator
from ibc_lite.evaluation.evaluator import create_gate_function, find_small_k
from ibc_lite.evaluation.patching import build_token_gates, close_gates
from ibc_lite.evaluation.results import Measurements
from ibc_lite.explanation import ComponentSummary, Explanation
from ibc_lite.explanation.patch_runner import iter_measurements, select_reference_row
from ibc_lite.explanation.pipeline import iter_explanation
from ibc_lite.graph import Level
from ibc_lite.hooks import gated_logits
from ibc_lite.model.freezing import frozen
from ibc_lite.tasks.alignment import select_aligned_prompts
from ibc_lite.tasks.task import Task
from ibc_lite.tasks.tokenization import get_top_tokens
from ibc_lite.utils.progress import ProgressGenerator
from ibc_lite.widgets.explorer.state import EXPLANATION_VIEW, Selection

DEFAULT_CACHE_SIZE = 64
EXPLANATION_CACHE_SIZE = 6  # Smaller, because an explanation holds its activations.

# The top next tokens and their probabilities, by predictor ("model", "circuit", ...).
type Predictions = dict[str, list[tuple[str, float]]]


class BoundedCache[Value](dict[Hashable, Value]):
    """A dictionary that evicts its oldest entry when it exceeds `max_size`."""

    def __init__(self, max_size: int = DEFAULT_CACHE_SIZE) -> None:
        self.max_size = max_size

    def __setitem__(self, key: Hashable, value: Value) -> None:
        super().__setitem__(key, value)
        if len(self) > self.max_size:
            del self[next(iter(self))]

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value for `key`, calling `compute` on a cache miss."""
        if key not in self:
            self[key] = compute()
        return self[key]


@dataclass(frozen=True, eq=False)
class Stage[Result]:
    """One type of result: its computation, its cache key and its cache."""

    iter_result: Callable[[Selection], ProgressGenerator[Result]]
    get_key: Callable[[Selection], Hashable]
    cache: BoundedCache[Result] = field(default_factory=BoundedCache)

    def get_result(self, selection: Selection) -> Result | None:
        """Return the cached result for `selection`, or None."""
        return self.cache.get(self.get_key(selection))


class Scheduler:
    """Runs the stages that a selection needs.

    Every circuit is evaluated and explained with the test task's default ablation, whichever noise
    it was trained with. The results of different noises are therefore comparable.
    """

    def __init__(self, train_task: Task, test_task: Task, level: Level) -> None:
        self._train_task = train_task
        self.test_task = test_task
        self._level = level
        # At most one entry, by (cache identity, cache key): starting another stage cancels it.
        self._suspended: dict[Hashable, ProgressGenerator[Any]] = {}
        # The groups, and then the links, of the latest explanation before it is complete.
        self.partial_explanations = BoundedCache[Explanation](max_size=1)
        self.default_k = Stage(self._iter_default_k, lambda selection: selection.run)
        self.predictions = Stage(self._iter_predictions, lambda selection: selection.result_key)
        self.measurements = Stage(self._iter_measurements, lambda selection: selection.circuit_key)
        self.explanation = Stage(
            self._iter_explanation,
            lambda selection: selection.result_key,
            BoundedCache(EXPLANATION_CACHE_SIZE),
        )
        self.card_explanation = Stage(
            lambda selection: self._iter_explanation(selection.card_selection),
            lambda selection: selection.card_selection.result_key,
            self.explanation.cache,
        )
        self.component_summary = Stage(
            self._iter_component_summary,
            lambda selection: (selection.card_selection.result_key, selection.focused[:1]),
        )

    def get_pending_stages(self, selection: Selection) -> list[Stage[Any]]:
        """Return the uncached stages that `selection` needs, in execution order: fastest first."""
        if selection.is_preview:
            return [self.default_k]
        stages: list[Stage[Any]] = [self.predictions]
        if selection.circuit is not None:
            stages.append(self.measurements)
            if selection.selected_row is None:  # The default row needs the measurements.
                stages.reverse()
            if selection.focused:
                stages += [self.card_explanation, self.component_summary]
            if selection.view == EXPLANATION_VIEW:
                stages.append(self.explanation)
        return [stage for stage in stages if stage.get_result(selection) is None]

    def run_stage(
        self, stage: Stage[Any], selection: Selection, deadline: float = math.inf
    ) -> None:
        """Start or resume a stage, and cache its result if it finishes.

        Args:
            stage: The stage to run. Nothing is run if its result is cached.
            selection: The stage's input.
            deadline: The `time.perf_counter()` value after which the stage is suspended. At least
                one model pass is run.
        """
        key = stage.get_key(selection)
        if key in stage.cache:
            return
        job = id(stage.cache), key
        generator = self._suspended.get(job) or stage.iter_result(selection)
        self._suspended = {}  # A generator that has raised cannot be resumed.
        try:
            with frozen(selection.task.model):
                next(generator)
                while time.perf_counter() < deadline:
                    next(generator)
            self._suspended[job] = generator
        except StopIteration as stop:
            stage.cache[key] = stop.value

    def get_evaluation(self, selection: Selection) -> Evaluation | None:
        """Return the circuit's evaluation on the test task, or None if it is not cached."""
        measurements = self.measurements.get_result(selection)
        return measurements and self._evaluator.summarize(measurements)

    def apply_defaults(self, selection: Selection) -> Selection:
        """Set k and the reference prompt, if they are unset and their defaults are computed."""
        if selection.is_preview:
            return selection.select_circuit(selection.run, self.default_k.get_result(selection))
        measurements = self.measurements.get_result(selection)
        if selection.selected_row is None and measurements:
            row = select_reference_row(self._evaluator, measurements)
            return replace(selection, selected_row=row)
        return selection

    @cached_property
    def _evaluator(self) -> Evaluator:
        """The test task's evaluator. It is lazy, because it first runs the model's probes."""
        return self._create_evaluator(self.test_task)

    def _create_evaluator(self, task: Task, rows: Iterable[int] | None = None) -> Evaluator:
        return Evaluator(
            task.model, task, self._level, rows=rows, use_cache=True, use_token_gates=True
        )

    def _iter_default_k(self, selection: Selection) -> ProgressGenerator[int]:
        assert selection.run is not None
        yield 0
        return find_small_k(self._train_task.model, self._train_task, selection.run)

    @torch.no_grad()
    def _iter_predictions(self, selection: Selection) -> ProgressGenerator[Predictions]:
        """Predict the next token with the model, the circuit and the ablated model."""
        model = selection.task.model
        evaluator = self._create_evaluator(selection.task, [selection.row])
        ((batch, ablation_values, model_logits),) = evaluator.iter_references()
        gate_values = {}
        if selection.circuit is not None:
            gate_values["circuit"] = create_gate_function(selection.circuit)(batch)
        if selection.ablated:
            full_circuit = Circuit.from_components(model, selection.task.graph.heads)
            gates = build_token_gates(full_circuit, batch.tokens.shape)
            close_gates(
                gates, full_circuit.graph, 0, selection.ablated, range(batch.tokens.shape[1])
            )
            gate_values["ablated model"] = gates
        predictions = {"model": get_top_tokens(model, model_logits[0])}
        for predictor, gates in gate_values.items():
            yield 0
            logits = gated_logits(model, batch.tokens, ablation_values, *gates)
            predictions[predictor] = get_top_tokens(model, logits[0])
        return predictions

    def _iter_measurements(self, selection: Selection) -> ProgressGenerator[Measurements]:
        assert selection.circuit is not None
        gate_function = create_gate_function(selection.circuit)
        (measurements,) = yield from iter_measurements(self._evaluator, [gate_function])
        return measurements

    def _iter_explanation(self, selection: Selection) -> ProgressGenerator[Explanation]:
        assert selection.circuit is not None
        evaluator = self._evaluator
        measurements = self.measurements.get_result(selection)
        if selection.task is not self.test_task:
            rows = select_aligned_prompts(selection.task, selection.row)
            evaluator = self._create_evaluator(selection.task, rows)
            measurements = None
        on_stage = partial(self.partial_explanations.__setitem__, selection.result_key)
        return iter_explanation(
            evaluator, selection.circuit, selection.row, measurements, on_stage=on_stage
        )

    def _iter_component_summary(self, selection: Selection) -> ProgressGenerator[ComponentSummary]:
        explanation = self.explanation.cache[selection.card_selection.result_key]
        return explanation.iter_component_summary(selection.focused[0])
