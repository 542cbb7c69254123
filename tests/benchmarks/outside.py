"""Reproduce the EAP-IG library's results on its Greater-Than file: `make outside`.

The file is Michael Hanna's (MIT) and is not part of this project; pass its path as an argument.
"""

import sys
from pathlib import Path

import ibc_lite as ibc
from tests.benchmarks.tables import print_table
from tests.benchmarks.trials import CACHE_DIRECTORY, load_gpt2

FILE = Path(__file__).parents[3] / "shared" / "reference" / "eap-ig" / "greater_than_data.csv"
PUBLISHED_VALUES = {
    "Full model": 0.8143,
    "Corrupted prompts": -0.457,
    "EAP": 0.6563,
    "EAP-IG": 0.7449,
}


def read_task(model, path):
    years = [f"{year:02}" for year in range(100)]
    return ibc.load_task(
        model,
        path,
        answer=lambda row: years[int(row["label"]) + 1 :],
        wrong_answer=lambda row: years[: int(row["label"]) + 1],
        metric="prob_diff",
    )


def main(path):
    model = load_gpt2()
    task = read_task(model, path)
    circuits = []
    for options in ({"method": "eap"}, {"method": "eap-ig", "objective": "metric"}):
        run_path = CACHE_DIRECTORY / f"outside-{options['method']}.safetensors"
        if not run_path.exists():
            CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            ibc.discover(model, task, "edge", **options).save(run_path)
        circuits.append(ibc.load_run(run_path).circuit(200))
    eap, eap_ig = ibc.evaluation.Evaluator(model, task, "edge").evaluate_circuits(circuits)
    measured = eap.full, eap.empty, eap.metric, eap_ig.metric
    rows = zip(
        PUBLISHED_VALUES,
        PUBLISHED_VALUES.values(),
        (f"{value:.4f}" for value in measured),
        strict=True,
    )
    print_table(["Probability difference", "EAP-IG library", "ibc_lite"], rows)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else FILE)
