"""Time the lessons and the explorer's controls in Jupyter."""

import re
import time
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil
from nbclient import NotebookClient
from playwright.sync_api import expect

from tests.benchmarks.tables import print_table
from tests.benchmarks.timing import time_call
from tests.refresh import execute_notebook
from tests.support.browser import click_center, drag_slider, expect_change, open_notebook
from tests.support.lessons import LESSONS, read_notebook

OUTPUT_MESSAGE_TYPES = {"stream", "display_data", "execute_result"}
PEAK_MEMORY_CELL = """
import resource
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9)
"""


def time_first_outputs(notebook):
    """Execute `notebook`, and return the seconds until each cell's first output, or its end."""
    start_times = {}
    delays = {}
    process_message = NotebookClient.process_message

    def record_message(client, message, cell, index):
        start_time = start_times.setdefault(index, time.perf_counter())
        is_finished = message["content"].get("execution_state") == "idle"
        if is_finished or message["msg_type"] in OUTPUT_MESSAGE_TYPES:
            delays.setdefault(index, time.perf_counter() - start_time)
        return process_message(client, message, cell, index)

    with patch.object(NotebookClient, "process_message", record_message):
        execute_notebook(notebook)
    return delays


def benchmark_lessons():
    def build_row(path):
        notebook = read_notebook(path)
        notebook.cells.append(notebook.cells[1].copy())
        notebook.cells[-1].update(source=PEAK_MEMORY_CELL, id="peak")
        seconds, delays = time_call(time_first_outputs, notebook)
        # Imports are not ours to display, and an explorer opens early only in a front end.
        blank_seconds = max(
            delay
            for index, delay in delays.items()
            if not re.search(r"import ibc_lite|explore\(", notebook.cells[index].source)
        )
        peak_gb = float(notebook.cells[-1].outputs[0].text)
        stored_kb = path.stat().st_size / 1e3
        return (
            path.stem,
            f"{seconds:.0f}",
            f"{blank_seconds:.1f}",
            f"{peak_gb:.1f}",
            round(stored_kb),
        )

    header = ["Lesson", "Seconds", "Longest cell without output, s", "Peak GB", "Stored kB"]
    print_table(header, map(build_row, LESSONS))


def get_kernel_memory_gb():
    processes = psutil.Process().children(recursive=True)
    kernels = [process for process in processes if "ipykernel_launcher" in process.cmdline()]
    return sum(kernel.memory_info().rss for kernel in kernels) / 1e9


def measure_seconds_until(element, condition, release_time):
    # Polling from Python would occupy one of the two cores that the kernel needs.
    element.page.wait_for_function(
        f"element => {condition}", arg=element.element_handle(), polling=30
    )
    return time.perf_counter() - release_time


def time_action(explorer, action):
    """Return the seconds from a mouse release to the new figure, metrics and explanation."""
    with expect_change(explorer.locator(".ibc-figure")):
        release_time = action()
    render_seconds = time.perf_counter() - release_time
    evaluation_seconds = measure_seconds_until(
        explorer, "!element.textContent.includes('Evaluating')", release_time
    )
    explanation_seconds = measure_seconds_until(
        explorer, "!element.textContent.includes('Computing')", release_time
    )
    return render_seconds, evaluation_seconds, explanation_seconds


def iter_explorer_rows(notebook, level):
    cell = f"import ibc_lite as ibc\nm = ibc.load_model()\nibc.explore(m, ibc.ioi(m), '{level}')"
    explorer = notebook.run(cell).locator(".ibc-explorer")
    expect(explorer).to_contain_text("faithfulness")
    expect(explorer).not_to_contain_text("Computing")

    def build_row(name, actions):
        times = []
        for action in actions:
            times.append(time_action(explorer, action))
            notebook.wait_until_idle()
        render_times, *stage_times = zip(*times, strict=True)
        milliseconds = f"{1e3 * median(render_times):.0f} ({1e3 * max(render_times):.0f})"
        seconds = [f"{median(values):.1f} ({max(values):.1f})" for values in stage_times]
        return level, name, milliseconds, *seconds, f"{get_kernel_memory_gb():.2f}"

    def build_drags(slider, *fractions):
        return [partial(drag_slider, explorer, slider, fraction) for fraction in fractions]

    def iter_clicks(*targets):
        for target in targets:
            target.hover()  # Hovering also changes the figure, so it precedes the timing.
            yield partial(click_center, target)

    def find_by_label(*labels):
        return [explorer.get_by_text(label, exact=True) for label in labels]

    yield build_row("k, on the explanation", build_drags("k", 0.25, 0.35, 0.5))
    yield build_row("k, back to an earlier value", build_drags("k", 0.35, 0.25))

    # A second drag, while the first one's explanation is computed. Neither k may be cached.
    def iter_interrupting_drag(first_fraction, second_fraction):
        drag_slider(explorer, "k", first_fraction)
        expect(explorer).to_contain_text("Computing the explanation")
        explorer.page.wait_for_timeout(3000)
        yield partial(drag_slider, explorer, "k", second_fraction)

    yield build_row(
        "k, during an explanation",
        chain(iter_interrupting_drag(0.8, 0.6), iter_interrupting_drag(0.9, 0.7)),
    )
    yield build_row(
        "switching views", iter_clicks(*find_by_label("Wiring", "Explanation", "Wiring"))
    )
    yield build_row("k, on the circuit diagram", build_drags("k", 0.07, 0.15, 0.85, 0.7, 0.55))
    yield build_row(
        "a component's card", iter_clicks(explorer.locator("[data-kind=part] text").nth(5))
    )
    yield build_row("Ablate", iter_clicks(*find_by_label("Ablate")))
    yield build_row("replay", build_drags("replay", 0.8, 0.5, 0.2))


def benchmark_explorer():
    header = ["Level", "Action", "Figure, ms", "Metrics, s", "Explanation, s", "Kernel, GB"]
    with TemporaryDirectory() as directory, open_notebook(Path(directory)) as notebook:
        print_table(
            header,
            chain(iter_explorer_rows(notebook, "node"), iter_explorer_rows(notebook, "edge")),
        )
