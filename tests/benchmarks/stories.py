"""Validate explanations by patching on held-out prompts.

Figures and cached results are written to build/stories/.

python -m tests.benchmarks.stories [quality] [real] [variables] [speed]
"""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import ibc_lite as ibc
from ibc_lite.evaluation import Evaluator
from ibc_lite.explanation.grouping import (
    build_link_patch,
    iter_groups_only_evaluation,
    list_candidate_links,
)
from ibc_lite.explanation.patch_runner import Patch, PatchRunner
from ibc_lite.shipped import find_shipped_run
from ibc_lite.tasks.alignment import AlignedPrompts, align_positions
from ibc_lite.utils.progress import run_to_completion
from ibc_lite.views.style import render_png
from tests.benchmarks.real_tasks import REAL_TASKS, VARIABLE_TASKS
from tests.benchmarks.story_tasks import TASKS
from tests.benchmarks.tables import print_table
from tests.benchmarks.timing import time_call, time_reference_step

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "build" / "stories"
EDGE_COUNT = 200
HEAD_COUNT = 20  # For the real tasks and the two-variable tasks.
MAX_HELD_OUT_PROMPTS = 32
SPEED_CASES = [("ioi", "node", 26), ("ioi", "edge", 250), ("flipped", "node", 26)]


def load_run(task, task_name, level):
    """Return the task's default run. It is discovered once, and then cached on disk."""
    train, _ = task.split()
    path = OUTPUT_DIRECTORY / f"{task_name}-{level}.safetensors"
    if not path.exists():
        run = find_shipped_run(train, level) or ibc.discover(task.model, train, level)
        run.save(path)
    return ibc.load_run(path)


def create_held_out_runner(explanation, task):
    """Return a runner on prompts outside `explanation.task` that align with its reference."""
    reference_tokens = explanation.task.tokens[explanation.row]
    reference_row = task.tokens.index(reference_tokens)
    used_tokens = set(explanation.task.tokens)
    position_maps = {}
    for row, tokens in enumerate(task.tokens):
        position_map = align_positions(task, reference_row, row)
        if position_map and tokens not in used_tokens and len(position_maps) < MAX_HELD_OUT_PROMPTS:
            position_maps[row] = position_map
    prompts = AlignedPrompts(position_maps, len(reference_tokens))
    circuit = explanation.circuit
    evaluator = Evaluator(
        task.model, task, circuit.level, rows=prompts.rows, use_cache=True, use_token_gates=True
    )
    return PatchRunner(evaluator, circuit, prompts)


def build_ungrouped_mlp_patches(runner, groups):
    """Return a patch for each position, of the MLPs that are in no group there."""
    mlps = {component for component in runner.circuit.parts if component.startswith("m")} - {"m0"}
    patches = []
    for position in sorted(set().union(*runner.prompts.position_maps.values())):
        grouped = [group.components for group in groups if group.position == position]
        patches.append(Patch(sorted(mlps.difference(*grouped)), position))
    return patches


def build_link_patches(circuit, groups):
    """Return a patch for each (source, target, port) that has an edge in the circuit."""
    patches = {}
    for candidate in list_candidate_links(groups):
        patch = build_link_patch(circuit.graph, *candidate)
        edges = circuit.graph.find_edges(patch.components, patch.target.inputs)
        if edges and (circuit.level == "node" or circuit.gates()[edges].any()):
            patches[candidate] = patch
    return patches


def measure_effects(runner, patches, rows=None):
    generator = runner.iter_patch_results(patches, rows or runner.prompts.rows)
    return [result.effect for result in run_to_completion(generator, "", show=False)]


def measure_quality(model, task_name, level):
    """Return one row of the quality table, without its first two columns."""
    build_task, head_count = TASKS[task_name]
    task = build_task(model)
    circuit = load_run(task, task_name, level).circuit(
        head_count if level == "node" else EDGE_COUNT
    )
    explanation = ibc.explain(model, task.split()[1], circuit, progress=False)
    explanation.save(OUTPUT_DIRECTORY / f"{task_name}-{level}.png")
    runner = create_held_out_runner(explanation, task)
    (evaluation,) = runner.task_evaluator.evaluate_circuits([circuit], progress=False)
    groups = list(explanation.group_names)
    if not groups:
        faithfulness = f"none of {evaluation.faithfulness:.2f}"
        return [explanation.n_prompts, "no groups", "", "", "", "", faithfulness]

    group_patches = [Patch(group.components, group.position) for group in groups]
    link_patches = build_link_patches(circuit, groups)
    with ibc.frozen(model):
        run_to_completion(runner.iter_unpatched_run(), "", show=False)
        group_effects = measure_effects(runner, group_patches)
        mlp_effects = measure_effects(runner, build_ungrouped_mlp_patches(runner, groups))
        link_effects = measure_effects(runner, list(link_patches.values()))
        groups_only = run_to_completion(iter_groups_only_evaluation(runner, groups), "", show=False)

    omitted_effects = dict(zip(link_patches, map(abs, link_effects), strict=True))
    reported_effects = [omitted_effects.pop(link[:3]) for link in explanation.group_links]
    errors = [
        abs(group.effect - effect) for group, effect in zip(groups, group_effects, strict=True)
    ]
    return [
        explanation.n_prompts,
        f"{sum(error <= 0.1 for error in errors)} of {len(groups)} ({max(errors):.2f})",
        f"{min(map(abs, group_effects)):.2f}",
        f"{max(map(abs, mlp_effects)):.2f}",
        f"{sum(effect > 0.02 for effect in reported_effects)} of {len(reported_effects)}",
        f"{max(omitted_effects.values(), default=0):.2f}",
        f"{groups_only.faithfulness:.2f} of {evaluation.faithfulness:.2f}",
    ]


def load_row(name, measure):
    """Return the table row that `measure()` computes. It is cached, so that a run can resume."""
    path = OUTPUT_DIRECTORY / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def iter_quality_rows(model):
    for level in ("node", "edge"):
        for task_name in TASKS:
            row = load_row(
                f"{task_name}-{level}", partial(measure_quality, model, task_name, level)
            )
            yield [task_name, ibc.graph.LEVEL_UNITS[level], *row]


def report_quality(model):
    header = ["Task", "Circuit", "Prompts", "Groups within 0.1 (worst)", "Weakest group"]
    header += ["Omitted MLPs", "Links over 0.02", "Strongest omitted path", "Groups alone"]
    print_table(header, iter_quality_rows(model))


def explain_attributed_circuit(task, task_name):
    """Explain the heads with the highest attribution patching scores on `task`."""
    path = OUTPUT_DIRECTORY / f"{task_name}-ap.safetensors"
    if not path.exists():
        ibc.discover(task.model, task, method="ap", progress=False).save(path)
    circuit = ibc.load_run(path).circuit(HEAD_COUNT)
    explanation = ibc.explain(task.model, task, circuit, progress=False)
    explanation.save(OUTPUT_DIRECTORY / f"{task_name}.png")
    return explanation


def measure_real_task(model, task_name):
    """Patch the groups on the reference prompt's form, and the links on all aligned prompts."""
    task = REAL_TASKS[task_name](model)
    explanation = explain_attributed_circuit(task, task_name)
    runner = explanation.runner
    position_maps = runner.prompts.position_maps
    same_form = [
        row for row in position_maps if position_maps[row] == position_maps[explanation.row]
    ]
    groups = list(explanation.group_names)
    links = explanation.group_links
    with ibc.frozen(model):
        group_patches = [Patch(group.components, group.position) for group in groups]
        group_effects = measure_effects(runner, group_patches, same_form)
        link_effects = measure_effects(
            runner, [build_link_patch(task.graph, *link[:3]) for link in links]
        )
    errors = [abs(link.effect - effect) for link, effect in zip(links, link_effects, strict=True)]
    return [
        f"{explanation.n_prompts} of {len(task)}",
        len(groups),
        f"{min(map(abs, group_effects), default=0):.2f}",
        f"{sum(error <= 0.04 for error in errors)} of {len(links)} ({max(errors, default=0):.2f})",
        f"{explanation.alone.faithfulness:.2f} of {explanation.evaluation.faithfulness:.2f}",
    ]


def report_real_tasks(model):
    header = ["Task", "Prompts", "Groups", "Weakest group on its own form"]
    header += ["Links within 0.04 (worst)", "Groups alone"]
    rows = ([name, *load_row(name, partial(measure_real_task, model, name))] for name in REAL_TASKS)
    print_table(header, rows)


def measure_variables(model, task_name):
    """Patch each group from each variable that it carries, on held-out prompts."""
    task = VARIABLE_TASKS[task_name](model)
    explanation = explain_attributed_circuit(task.split()[1], task_name)
    rows = create_held_out_runner(explanation, task).prompts
    evaluator = Evaluator(model, task, "node", rows=rows, use_cache=True, use_token_gates=True)
    runner = PatchRunner(evaluator, ibc.Circuit.from_components(model, task.graph.heads), rows)
    pairs = [(group, name) for group in explanation.group_names for name in group.carries]
    with ibc.frozen(model):
        run_to_completion(runner.iter_unpatched_run(), "", show=False)
        patches = [Patch(group.components, group.position, variable=name) for group, name in pairs]
        effects = measure_effects(runner, patches)
    errors = [
        abs(group.variable_effects[name] - effect)
        for (group, name), effect in zip(pairs, effects, strict=True)
    ]
    named = {name for _, name in pairs}
    return [
        ", ".join(sorted(named)),
        ", ".join(sorted(set(task.counterfactuals) - named)),
        f"{sum(error <= 0.1 for error in errors)} of {len(pairs)} ({max(errors, default=0):.2f})",
    ]


def report_variables(model):
    rows = (
        [name, *load_row(name, partial(measure_variables, model, name))] for name in VARIABLE_TASKS
    )
    print_table(["Task", "Named", "Not named", "Within 0.1 (worst)"], rows)


def explain_and_render(task, circuit):
    return render_png(ibc.explain(task.model, task, circuit, progress=False).plot())


def iter_speed_rows(model):
    """Time each explanation with its figure, between two reference steps: shared cores vary."""
    step_seconds = [time_reference_step(model, repeat_count=1)]
    for task_name, level, k in SPEED_CASES:
        build_task, _ = TASKS[task_name]
        task = build_task(model)
        circuit = load_run(task, task_name, level).circuit(k)
        _, test = task.split()
        row = [task_name, circuit]
        for variant in (replace(test, counterfactual_tokens={}), test):
            seconds, _ = time_call(explain_and_render, variant, circuit)
            step_seconds.append(time_reference_step(model, repeat_count=1))
            row += [f"{seconds:.0f}", f"{seconds / fmean(step_seconds[-2:]):.2f}"]
        yield row


def report_speed(model):
    header = ["Task", "Circuit", "Seconds", "Reference steps"]
    print_table([*header, "With variables, s", "Reference steps"], iter_speed_rows(model))


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    reports = {
        "speed": report_speed,
        "quality": report_quality,
        "real": report_real_tasks,
        "variables": report_variables,
    }
    gpt2 = ibc.load_model("gpt2")
    for report_name in sys.argv[1:] or reports:
        reports[report_name](gpt2)
