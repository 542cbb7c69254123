"""Print the tables of docs/performance.md: `make benchmark`. Keep the machine idle.

Pass keys of BENCHMARKS as arguments to run only those benchmarks.
"""

import json
import os
import subprocess
import sys
from functools import cache
from itertools import product
from unittest.mock import patch

from tests.benchmarks import batch_sizes, jupyter, sweeps
from tests.benchmarks.tables import print_table
from tests.support.lessons import ROOT

LEVELS = ["node", "edge"]
# With only AVX2, the package selects float32 and PyTorch's default matmul, as on Colab's CPUs.
COLAB_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "ATEN_CPU_CAPABILITY": "avx2"}
# Each configuration's dtype and environment variables.
SETUPS = {
    "best": ("best", {}),
    "float32": ("float32", {}),
    "one thread": ("float32", COLAB_ENVIRONMENT),
}


def run_measurement(setup, function, *arguments, **keywords):
    call = json.dumps([function, arguments, keywords])
    command = [sys.executable, "-m", "tests.benchmarks.measures", call]
    output = subprocess.check_output(command, text=True, env=os.environ | SETUPS[setup][1])
    return json.loads(output.splitlines()[-1])


@cache
def get_reference_seconds(setup):
    if setup == "float32":  # The reference step always uses float32.
        return get_reference_seconds("best")
    return run_measurement(setup, "measure_reference_step")


def time_discovery(setup, task, level, **options):
    return run_measurement(setup, "measure_discovery", task, level, SETUPS[setup][0], **options)


def benchmark_steps():
    def build_row(setup, task, level):
        result = run_measurement(setup, "measure_steps", task, level, SETUPS[setup][0])
        ratios = (
            f"{result['step'] / result[baseline]:.2f}" for baseline in ("ungated", "optimized")
        )
        return setup, task, level, f"{1e3 * result['step']:.0f}", *ratios

    cases = product(SETUPS, ["copying"], LEVELS)
    header = ["Set-up", "Task", "Level", "Step, ms", "× ungated", "× ungated and optimized"]
    print_table(header, (build_row(*case) for case in cases))


def benchmark_discovery():
    def build_row(model_name, setup, level, noise):
        result = time_discovery(setup, "ioi", level, model_name=model_name, noise=noise)
        seconds = result["seconds"]
        cells = (
            f"{seconds:.0f}",
            f"{seconds / get_reference_seconds(setup):.1f}",
            f"{result['peak']:.1f}",
        )
        return model_name, setup, level, noise, *cells

    default_seconds = get_reference_seconds("best")
    one_thread_seconds = get_reference_seconds("one thread")
    print(f"\nA plain step: {default_seconds:.1f} s, and {one_thread_seconds:.1f} s on one thread.")
    cases = [*product(["gpt2"], ["best"], LEVELS, ["corrupted", "shuffled"])]
    cases += product(["gpt2"], ["one thread"], LEVELS, ["corrupted"])
    cases += product(["gpt2-medium"], ["best"], LEVELS, ["corrupted"])
    header = ["Model", "Set-up", "Level", "Noise", "Seconds", "Plain steps", "Peak GB"]
    print_table(header, (build_row(*case) for case in cases))


def benchmark_peers():
    python = str(ROOT / "build" / "auto-circuit" / "bin" / "python")
    names = {"EAP": "EAP; auto-circuit", "evaluation": "ten sizes; auto-circuit"}
    names["lens"] = "EAP; TransformerLens"
    setup = "float32"
    task = "ioi"
    results = run_measurement(setup, "measure_peers", task, python)
    rows = []
    for job, (seconds, peer_seconds, difference) in results.items():
        timings = [f"{value:.1f}" for value in (seconds, peer_seconds, peer_seconds / seconds)]
        rows.append([setup, task, names[job], *timings, f"{difference:.0e}"])
    print_table(
        ["Set-up", "Task", "Job; peer", "ibc_lite, s", "Peer, s", "Ratio", "Difference"], rows
    )


def benchmark_latencies():
    names = {"small": "16 prompts", "gender": "Free text", "ioi": "IOI", "lists": "1,280"}
    columns = [run_measurement("best", "measure_latencies", task) for task in names]
    rows = ([label, *(f"{column[label]:.1f}" for column in columns)] for label in columns[0])
    print_table(["Seconds", *names.values()], rows)


def benchmark_gated_passes():
    def build_row(setup):
        heads, edges = run_measurement(setup, "measure_gated_passes", SETUPS[setup][0])
        return setup, f"{1e3 * heads:.0f}", f"{1e3 * edges:.0f}", f"{edges / heads:.1f}"

    print_table(["Set-up", "Heads, ms", "Edges, ms", "Ratio"], map(build_row, SETUPS))


def benchmark_edge_acdc():
    seconds = run_measurement("best", "measure_edge_acdc")
    print(f"\nACDC on the edges of Greater-Than: {seconds:.0f} s.")


def benchmark_prompt_lengths():
    def build_row(label, setup, task, level):
        step_count = 8 if task == "long" else 30
        result = time_discovery(setup, task, level, noise="gaussian", steps=step_count)
        return (
            label,
            level,
            f"{result['setup']:.1f}",
            f"{1e3 * result['step']:.0f}",
            f"{result['peak']:.1f}",
        )

    labels = {"free": "5 to 60 tokens, each once", "long": "150 tokens"}
    cases = [(label, "best", task, level) for task, label in labels.items() for level in LEVELS]
    print_table(
        ["Input", "Level", "Set-up, s", "Step, ms", "Peak GB"], (build_row(*case) for case in cases)
    )


def benchmark_xl():
    stages = run_measurement("best", "measure_xl")
    rows = ((name, f"{seconds:.1f}", f"{peak:.1f}") for name, (seconds, peak) in stages.items())
    print_table(["GPT-2 XL's shape", "Seconds", "Peak GB so far"], rows)


def benchmark_lessons_on_one_thread():
    with patch.dict(os.environ, COLAB_ENVIRONMENT):
        jupyter.benchmark_lessons()


BENCHMARKS = {
    "discoveries": benchmark_discovery,
    "waits": benchmark_latencies,
    "steps": benchmark_steps,
    "gated_passes": benchmark_gated_passes,
    "peers": benchmark_peers,
    "edge_acdc": benchmark_edge_acdc,
    "sizes": benchmark_prompt_lengths,
    "xl": benchmark_xl,
    "sliders": jupyter.benchmark_explorer,
    "lessons": jupyter.benchmark_lessons,
    "slow_lessons": benchmark_lessons_on_one_thread,
    # These are last, because they load the model in this process.
    "sweeps": sweeps.main,
    "batch_sizes": batch_sizes.main,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
