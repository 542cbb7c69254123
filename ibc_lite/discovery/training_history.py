"""Record a training for `discover`: its history, its replay frames, and an interrupted result."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from ibc_lite.ablation.registry import resolve_ablation
from ibc_lite.discovery.job import Job
from ibc_lite.discovery.recipes import extract_recipe
from ibc_lite.discovery.run import Run, build_history_table
from ibc_lite.graph import Activations
from ibc_lite.model.forward import get_device
from ibc_lite.model.kv_cache import count_bytes
from ibc_lite.model.padding import stack_rows
from ibc_lite.noise import Noise
from ibc_lite.selection import GateScorer, limit_to_paths
from ibc_lite.tasks.task import Batch
from ibc_lite.training import INITIAL_GATE_LOGIT, Recipe, TrainingStep, train

REPLAY_FRAME_COUNT = 10
MAX_NOISE_CACHE_BYTES = 500_000_000
CONSTANT_ANSWER_NOTE = (
    "All prompts share their answer, so the ablation preserves it and no gate is needed for it. "
    "Vary the answer, or add corrupted prompts."
)


class Interrupted(KeyboardInterrupt):
    """The user interrupted training. `run` holds the partial result."""

    last_run: Run | None = None  # A notebook keeps only its most recent exception.

    def __init__(self, run: Run) -> None:
        super().__init__(
            f"{run.caption} To get the partial result, type: run = ibc.interrupted_run()"
        )
        self.run = run
        Interrupted.last_run = run


def interrupted_run() -> Run:
    """Return the partial result of the most recently interrupted training."""
    if Interrupted.last_run is None:
        raise LookupError("No training has been interrupted since Python started. Call discover.")
    return Interrupted.last_run


def run_training(job: Job) -> Run:
    """Run `training.train` for IBCircuit, its variants or subnetwork probing, and record it."""
    task = job.task
    seed = job.settings["seed"]
    recipe = extract_recipe(job.settings)
    # The settings hold only the name of a custom noise function.
    ablation = resolve_ablation(job.user_options.get("noise") or job.settings["noise"], task)
    history = TrainingHistory(recipe, task.graph.size(job.level), get_device(job.model))

    def build_run() -> Run:
        scores = history.scores
        if recipe.whole_paths:
            scores = limit_to_paths(task.graph, scores)
        preserves_answer = task.has_constant_answer and not ablation.uses_corrupted_prompts
        return replace(
            job.build_run(scores),
            history=build_history_table(history.rows),
            replay=history.build_replay(),
            note=CONSTANT_ANSWER_NOTE if preserves_answer else "",
        )

    try:
        with job.prepare_model(
            batch_size=recipe.batch_size,
            backward=True,
            statistics=ablation.uses_statistics,
            cached_logit_count=min(len(task), recipe.steps * recipe.batch_size),
        ) as advance_progress:
            noise = ablation.create_training_noise(job.model, task, job.level, seed)
            if ablation.uses_corrupted_prompts:
                # If training will sample every prompt, recording them in full batches is faster.
                samples_every_prompt = len(task) <= recipe.steps * recipe.batch_size
                noise = _cache_noise(noise, task.batches() if samples_every_prompt else [])
            for step in train(job.model, task, job.level, noise, recipe, seed):
                history.record_step(step)
                advance_progress(1 / recipe.steps)
                if callable(job.progress):
                    job.progress(build_history_table(history.rows))
    except KeyboardInterrupt:
        raise Interrupted(build_run()) from None
    return build_run()


def _cache_noise(noise: Noise, initial_batches: Iterable[Batch]) -> Noise:
    """Cache a deterministic noise by row, `initial_batches` first, up to a limit in bytes."""
    cache: dict[int, tuple[Activations, int]] = {}  # row -> (its batch's values, its batch index)
    remaining_bytes = MAX_NOISE_CACHE_BYTES

    def get_ablation_values(batch: Batch) -> Activations:
        nonlocal remaining_bytes
        if all(row in cache for row in batch.rows):
            return stack_rows([cache[row] for row in batch.rows], batch.tokens.shape[1])
        ablation_values = noise(batch)
        remaining_bytes -= count_bytes(ablation_values)
        if remaining_bytes > 0:
            for index, row in enumerate(batch.rows):
                cache[row] = (ablation_values, index)
        return ablation_values

    for batch in initial_batches:
        if remaining_bytes > 0:
            get_ablation_values(batch)
    return get_ablation_values


class TrainingHistory:
    """A row of statistics for each step, the gates at regular intervals, and the current scores."""

    def __init__(self, recipe: Recipe, gate_count: int, device: torch.device) -> None:
        self.scorer = GateScorer(recipe.score, gate_count, device)
        self.frame_interval = math.ceil(recipe.steps / REPLAY_FRAME_COUNT)
        self.rows: list[list[float]] = []
        self.gates = torch.full((gate_count,), INITIAL_GATE_LOGIT).sigmoid()
        self.scores = self.gates
        self.frames: dict[int, Float[Tensor, " gate"]] = {0: self.gates}

    def record_step(self, step: TrainingStep) -> None:
        """Append one step, or raise if its loss is not finite."""
        step_number = len(self.rows) + 1
        gates = step.omega.sigmoid()
        # Reading these four values is the only GPU synchronization in a step.
        statistics = torch.stack(
            [step.kl, step.information_loss, gates.mean(), (gates > 0.5).sum()]
        )
        kl, information_loss, mean_gate, open_gate_count = statistics.tolist()
        if not math.isfinite(kl + information_loss + mean_gate):
            raise FloatingPointError(
                f"The loss became NaN or infinite at step {step_number}, so there are no scores. "
                "Try dtype=torch.float32 or a smaller lr, and check any custom hooks."
            )
        self.scores = self.scorer.update_scores(step.omega, step.gates)
        self.gates = gates
        self.rows.append([kl, information_loss, step.alpha, mean_gate, open_gate_count])
        if step_number % self.frame_interval == 0:
            self.frames[step_number] = gates

    def build_replay(self) -> dict[int, UInt8[Tensor, " gate"]]:
        """Return the recorded and the final gates by step, quantized to one byte each."""
        frames = self.frames | {len(self.rows): self.gates}
        return {step: (255 * gates).round().byte().cpu() for step, gates in frames.items()}
