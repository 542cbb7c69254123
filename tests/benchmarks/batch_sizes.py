"""Compare the time and the circuits of the default edge recipe at several batch sizes."""

from statistics import median

import torch

import ibc_lite as ibc
from tests.benchmarks.tables import format_median_and_range, print_table
from tests.benchmarks.timing import time_call
from tests.benchmarks.trials import SEEDS, build_splits

TASK_NAMES = ["flipped", "ioi", "greater_than", "agreement"]
BATCH_SIZES = [4, 16, 32]
CIRCUIT_SIZES = [100, 250]


def measure_batch_size(task_name, batch_size):
    """Return a table row. Each seed has its own prompts, and its circuits are tested held out."""
    durations = []
    tables = []
    for seed in SEEDS:
        train, test = build_splits(task_name, seed)
        options = {"batch_size": batch_size, "seed": seed, "progress": False}
        seconds, run = time_call(ibc.discover, train.model, train, "edge", **options)
        durations.append(seconds)
        tables.append(ibc.compare(train.model, test, {"": run}, CIRCUIT_SIZES).set_index("k"))
    kls = [format_median_and_range(table.kl[k] for table in tables) for k in CIRCUIT_SIZES]
    return task_name, batch_size, f"{median(durations):.1f}", *kls


def main(task_names=TASK_NAMES):
    if not torch.cuda.is_available():
        print("\nThe comparison of batch sizes is skipped: it would take hours without a GPU.")
        return
    header = ["Task", "Batch size", "Seconds", *(f"KL at {k} edges" for k in CIRCUIT_SIZES)]
    rows = (measure_batch_size(name, size) for name in task_names for size in BATCH_SIZES)
    print_table(header, rows)
