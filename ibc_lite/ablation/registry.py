"""Resolve the value of `noise=` or `ablation=` to a function of `noise`, or to a custom one."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.ablation.resampling import get_corrupted_tokens
from ibc_lite.graph import Activations, Graph, Level
from ibc_lite.noise import Noise, corrupted, gaussian, mean, shuffled, zero
from ibc_lite.tasks.task import Batch, Task
from ibc_lite.utils.validation import require_choice

NoiseFactory = Callable[[TransformerBridge, Task, Level, int], Noise]
AblationSpec = str | NoiseFactory | None  # The type of noise= and ablation=.


class Ablation(NamedTuple):
    """One kind of ablation, for both training (`noise=`) and evaluation (`ablation=`)."""

    name: str
    create_training_noise: NoiseFactory
    create_evaluation_noise: NoiseFactory  # Excludes each prompt from its ablation values.
    uses_corrupted_prompts: bool = False
    uses_statistics: bool = False


ABLATIONS = {
    ablation.name: ablation
    for ablation in [
        Ablation("corrupted", corrupted, corrupted, uses_corrupted_prompts=True),
        Ablation("shuffled", shuffled, shuffled),
        Ablation("gaussian", gaussian, partial(gaussian, leave_one_out=True), uses_statistics=True),
        Ablation("mean", mean, mean, uses_statistics=True),
        Ablation("zero", zero, zero),
    ]
}


def resolve_ablation(spec: AblationSpec, task: Task, keyword: str = "noise") -> Ablation:
    """Return the ablation that a user's argument specifies.

    Args:
        spec: A key of `ABLATIONS`, a noise factory, or None for the task's default.
        task: The task to ablate. Its default is "corrupted" if it has corrupted prompts.
        keyword: The argument's name, for error messages.
    """
    if spec is None:
        spec = "shuffled" if task.corrupted_tokens is None else "corrupted"
    if callable(spec):
        for ablation in ABLATIONS.values():
            if ablation.create_training_noise is spec:
                return ablation
        return _build_custom_ablation(spec, keyword)
    require_choice(keyword, spec, ABLATIONS)
    if ABLATIONS[spec].uses_corrupted_prompts:
        get_corrupted_tokens(task)  # Raises before any work if the task has none.
    return ABLATIONS[spec]


def _build_custom_ablation(factory: NoiseFactory, keyword: str) -> Ablation:
    """Wrap a user's noise factory, with validation of its signature and its return value."""
    hint = (
        "It must take (model, task, level, seed), and return a function from a batch to "
        "{hook name: activation}, as ibc.noise.shuffled does."
    )
    try:
        inspect.signature(factory).bind("model", "task", "level", "seed")
    except TypeError:
        raise TypeError(f"The function for {keyword}= has the wrong signature. {hint}") from None

    def create_noise(model: TransformerBridge, task: Task, level: Level, seed: int) -> Noise:
        noise = factory(model, task, level, seed)
        if not callable(noise):
            raise TypeError(
                f"The function for {keyword}= returned a {type(noise).__name__}. {hint}"
            )
        hook_names = Graph.get_cached(model).get_source_hook_names(level)
        return lambda batch: _select_custom_values(noise(batch), hook_names, batch)

    # The parentheses distinguish a custom function named "mean" from the built-in ablation.
    return Ablation(f"{getattr(factory, '__name__', 'function')}()", create_noise, create_noise)


def _select_custom_values(values: Activations, hook_names: list[str], batch: Batch) -> Activations:
    """Return a custom ablation's `values` at `hook_names`, with an entry for each prompt.

    The result has no KV cache, which would be stale if the user edited a recording's activations.
    """
    selected = {name: values[name] for name in hook_names if name in values}
    prompt_count, length = batch.tokens.shape
    for name, epsilon in selected.items():
        if epsilon.shape[:2] not in ((prompt_count, length), (1, length)):
            raise ValueError(
                f"The custom ablation's {name!r} has the shape {list(epsilon.shape)}, but the "
                f"batch has {prompt_count} prompts of {length} tokens. Compute the values for the "
                "batch that the function receives."
            )
        selected[name] = epsilon.expand(prompt_count, *epsilon.shape[1:])
    return selected
