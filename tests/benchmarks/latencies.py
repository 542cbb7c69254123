"""Time each public function on one task, in the order of a user's workflow."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import ibc_lite as ibc
from ibc_lite.graph import LEVEL_UNITS
from ibc_lite.views.audit_report import render_audit
from ibc_lite.views.style import render_png
from tests.benchmarks import workloads
from tests.benchmarks.real_tasks import REAL_TASKS
from tests.benchmarks.timing import time_call, time_reference_step

TASKS = workloads.TASKS | REAL_TASKS
CIRCUIT_SIZES = {"node": 26, "edge": 250}
COMPARED_SIZES = [30, 100, 300, 1000, 3000]
SWEEP_PROMPT_COUNT = 8


class Stopwatch(dict):
    """Seconds by label."""

    def time(self, label, action, *arguments, **keywords):
        self[label], result = time_call(action, *arguments, **keywords)
        print(f"{label}: {self[label]:.2f}", file=sys.stderr)
        return result


def time_task_functions(stopwatch, task, directory):
    path = directory / "task.csv"
    stopwatch.time("`task.save`", task.save, path)
    stopwatch.time("`load_task`", ibc.load_task, task.model, path)
    stopwatch.time("A task's preview", task._repr_html_)
    stopwatch.time("`filter_correct`", task.filter_correct)
    stopwatch.time("`workbench`", lambda: ibc.workbench(task.model).create_snapshot())


def time_level_functions(stopwatch, train, test, level, directory):
    model = train.model
    k = CIRCUIT_SIZES[level]

    def time_function(label, *arguments, **keywords):
        return stopwatch.time(f"{label}, {LEVEL_UNITS[level]}", *arguments, **keywords)

    def save_and_load(result, load, name):
        result.save(directory / name)
        return load(directory / name)

    def open_explorer():
        # In a front end, the cell finishes with the first display, and the stages follow.
        with patch("ibc_lite.widgets.explorer.view.has_front_end", lambda: True):
            return ibc.explore(model, test, run=run).create_snapshot()

    method = "ap" if level == "node" else "eap"
    time_function("Attribution patching", ibc.discover, model, train, level, method, progress=False)
    run = time_function("`discover`", ibc.discover, model, train, level, progress=False)
    circuit = time_function("`run.circuit`", run.circuit, k)
    time_function("Saving and loading a run", save_and_load, run, ibc.load_run, level)
    time_function("The same for a circuit", save_and_load, circuit, ibc.load_circuit, f"{k}.json")
    time_function("`run.plot`", lambda: render_png(run.plot()))
    time_function("`circuit.plot`", lambda: render_png(circuit.plot()))
    time_function("`explore`, to its first display", open_explorer)
    time_function("`evaluate`", ibc.evaluate, model, test, circuit)
    explanation = time_function("`explain`", ibc.explain, model, test, circuit, progress=False)
    time_function("`explanation.plot`", lambda: render_png(explanation.plot()))
    time_function("`explanation.card`", explanation.card, circuit.parts[-1])
    return run


def time_experiments(stopwatch, train, test, edge_run):
    model = train.model

    def compute_verdict():
        audit = ibc.audit(model, train, test, edge_run, CIRCUIT_SIZES["edge"], progress=False)
        assert audit.verdict
        return audit

    def generate_ablated_text():
        with ibc.ablate_components(model, "a9.h9", "mean", test):
            return model.generate(test.prompts[0], max_new_tokens=10, verbose=False)

    stopwatch.time(
        "`compare`, five sizes", ibc.compare, model, test, {"": edge_run}, COMPARED_SIZES
    )
    audit = stopwatch.time("`audit`, to its verdict", compute_verdict)
    stopwatch.time("`audit`, its table", render_audit, audit)
    stopwatch.time("`patch` of a path", ibc.patch, model, test, "m0", -1, "a9.h9<q>")
    stopwatch.time("`ablate_components`, ten tokens", generate_ablated_text)
    sample = train.sample(SWEEP_PROMPT_COUNT)
    for component in ("residual", "head"):
        label = f"`sweep_patches`, {component}"
        stopwatch.time(label, ibc.sweep_patches, model, sample, component, progress=False)


def measure_latencies(task_name):
    stopwatch = Stopwatch()
    model = stopwatch.time("`load_model`", ibc.load_model)
    task = stopwatch.time("Building the task", TASKS[task_name], model)
    train, test = task.split()
    with TemporaryDirectory() as directory:
        time_task_functions(stopwatch, task, Path(directory))
        stopwatch.time("`explain`, with no circuit", ibc.explain, model, task, progress=False)
        time_level_functions(stopwatch, train, test, "node", Path(directory))
        edge_run = time_level_functions(stopwatch, train, test, "edge", Path(directory))
    time_experiments(stopwatch, train, test, edge_run)
    return stopwatch | {"A reference step": time_reference_step(model)}
