"""`explain`: run the stages that turn a circuit into an explanation."""

from collections.abc import Callable
from dataclasses import replace

import torch
from transformer_lens.model_bridge import TransformerBridge

from ibc_lite.ablation.registry import AblationSpec
from ibc_lite.circuit import Circuit
from ibc_lite.discovery.discover import discover
from ibc_lite.evaluation.evaluator import Evaluator, create_gate_function, find_small_k
from ibc_lite.evaluation.results import Measurements
from ibc_lite.explanation import grouping
from ibc_lite.explanation.attribution import iter_component_statistics
from ibc_lite.explanation.descriptions import ReferencePrompt, name_groups
from ibc_lite.explanation.patch_runner import PatchRunner, iter_measurements, select_reference_row
from ibc_lite.explanation.result import Explanation, HeldOutCounts
from ibc_lite.explanation.variables import iter_variable_search
from ibc_lite.model.compatibility import require_attention_values
from ibc_lite.model.freezing import frozen
from ibc_lite.model.memory import require_memory
from ibc_lite.tasks.alignment import select_aligned_prompts
from ibc_lite.tasks.task import Task, require_row, require_task, split_train_test
from ibc_lite.tasks.tokenization import shuffle_rows_by_content
from ibc_lite.utils.progress import ProgressGenerator, run_to_completion
from ibc_lite.utils.validation import require_instance

MAX_EVALUATED_PROMPTS = 64
STAGE_COUNT = 8  # The stages of `iter_explanation` that the progress bar counts.


def explain(
    model: TransformerBridge,
    task: Task,
    circuit: Circuit | None = None,
    row: int | None = None,
    ablation: AblationSpec = None,
    *,
    progress: bool = True,
) -> Explanation:
    """Explain how a circuit performs its task, and test each group and link by patching.

    Args:
        model: A TransformerLens model. It is not modified.
        task: The prompts, preferably held out from the circuit's discovery.
        circuit: A circuit of heads or of edges. If None, the task is split, and a small circuit of
            heads is discovered on the training prompts and evaluated on the test prompts. If those
            are few, the groups are tested on training prompts too; `held_out` has the counts.
        row: The row of the reference prompt. The default is a typical prompt on which the model
            and the circuit are correct. Effects are means over the prompts that align with it.
        ablation: The ablation of everything outside the circuit, as in `evaluate`.
        progress: Whether to show progress bars.
    """
    require_task(model, task)
    if row is not None:
        require_row(task, row)
    task = replace(task, model=model)
    sampled_tokens = set(task.sample(MAX_EVALUATED_PROMPTS).tokens)
    held_out_rows = None
    if circuit is None:
        train, test = split_train_test(task)
        held_out_tokens = set(test.tokens) - set(train.tokens)
        held_out_rows = {i for i, tokens in enumerate(task.tokens) if tokens in held_out_tokens}
        sampled_tokens |= held_out_tokens
        circuit = Circuit.from_components(model, [], "node")
    require_instance("circuit", circuit, Circuit, "run.circuit(k)")
    circuit.graph.require_match(task.graph, "circuit")

    shuffled_rows = shuffle_rows_by_content(task.tokens)
    rows = [index for index in shuffled_rows if task.tokens[index] in sampled_tokens]
    rows.sort(key=lambda index: index not in (held_out_rows or ()))
    rows = sorted(rows[:MAX_EVALUATED_PROMPTS])
    evaluator = Evaluator(
        model, task, circuit.level, ablation, rows=rows, use_cache=True, use_token_gates=True
    )
    # Training prompts count too in deciding whether there is anything to discover.
    if held_out_rows is not None and not evaluator.get_baselines(progress=progress).invalid_reason:
        run = discover(model, train, noise=ablation, progress=progress)
        circuit = run.circuit(find_small_k(model, train, run, ablation))
    with frozen(model):
        generator = iter_explanation(evaluator, circuit, row, held_out_rows=held_out_rows)
        return run_to_completion(generator, "Explaining", progress, STAGE_COUNT)


def iter_explanation(
    evaluator: Evaluator,
    circuit: Circuit,
    row: int | None,
    measured: Measurements | None = None,
    *,
    held_out_rows: set[int] | None = None,
    on_stage: Callable[[Explanation], None] = lambda explanation: None,
) -> ProgressGenerator[Explanation]:
    """Compute an explanation, yielding between forward passes. Call inside `frozen`.

    Args:
        evaluator: An evaluator of the task, with `use_token_gates=True`.
        circuit: The circuit to explain.
        row: The row of the reference prompt, or None to select a typical one.
        measured: The evaluator's measurements of `circuit`, if they are already computed.
        held_out_rows: The rows that the circuit's discovery never saw, if they are known. The
            circuit's evaluation uses only these, and the aligned prompts use these first.
        on_stage: Called with the partial explanation after the groups, and after the links.
    """
    require_attention_values(evaluator.model)
    if measured is None:
        (measured,) = yield from iter_measurements(evaluator, [create_gate_function(circuit)])
    task = evaluator.task
    evaluation = evaluator.summarize(measured)
    row = select_reference_row(evaluator, measured) if row is None else int(row)
    # The evaluator's rows are cheaper than the others, because it has cached their baselines.
    prompts = select_aligned_prompts(task, row, preferred_rows=held_out_rows or evaluator.rows)
    held_out = None
    if held_out_rows is not None:
        rows = sorted(held_out_rows.intersection(evaluator.rows))
        held_out = HeldOutCounts(len(rows), len(held_out_rows.intersection(prompts)))
        if rows:
            measured = measured.take(list(map(evaluator.rows.index, rows)))
            evaluation = evaluator.select_rows(rows).summarize(measured)
    runner = PatchRunner(evaluator, circuit, prompts)
    lengths = task.take(prompts.rows).lengths
    require_memory(evaluator.model, "edge", torch.float32, lengths, backward=True)

    yield from runner.iter_unpatched_run()
    statistics = yield from iter_component_statistics(runner)
    table = grouping.build_component_table(runner, statistics)
    groups: list[grouping.Group] = []
    if evaluation.can_tell:
        groups = yield from grouping.iter_group_search(runner, statistics, table)
    groups_only = yield from grouping.iter_groups_only_evaluation(runner, groups)
    prompt = ReferencePrompt.from_row(task, row)
    names = name_groups(groups, prompt)
    explanation = Explanation(
        evaluation, groups_only, runner, statistics, prompt, names, [], table, held_out
    )
    on_stage(explanation)

    links = yield from grouping.iter_link_search(runner, statistics, groups)
    on_stage(replace(explanation, group_links=links))

    updated = yield from iter_variable_search(runner, groups)
    names = {updated[group]: name for group, name in names.items()}
    links = [
        link._replace(source=updated[link.source], target=updated[link.target]) for link in links
    ]
    return replace(explanation, group_names=names, group_links=links)
