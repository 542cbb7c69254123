"""The measurements of `make benchmark`. Each runs in a separate process, and prints JSON."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.attribution_patching import (
    EdgeAttributionConfig,
    attribution_patch,
)

import ibc_lite as ibc
from ibc_lite.discovery.recipes import PLAIN_RECIPES
from ibc_lite.hooks import gated_logits
from ibc_lite.model.loading import get_fastest_dtype
from ibc_lite.views.style import render_png
from tests.benchmarks.latencies import measure_latencies as measure_latencies
from tests.benchmarks.timing import (
    get_peak_memory_gb,
    get_synchronized_time,
    time_call,
    time_reference_step,
)
from tests.benchmarks.workloads import TASKS

CIRCUIT_SIZES = [10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000]


def resolve_dtype(model, name):
    return get_fastest_dtype(model) if name == "best" else getattr(torch, name)


def measure_discovery(task_name, level, dtype, model_name="gpt2", **options):
    """Time a whole `discover` in a fresh process, including its probes and set-up."""
    model = ibc.load_model(model_name)
    task = TASKS[task_name](model)
    timestamps = []
    if dtype != "best":
        options["dtype"] = getattr(torch, dtype)
    start = get_synchronized_time()
    run = ibc.discover(
        model, task, level, progress=lambda _: timestamps.append(get_synchronized_time()), **options
    )
    results = {
        "seconds": get_synchronized_time() - start,
        "peak": get_peak_memory_gb(),
        "dtype": run.environment["dtype"],
    }
    if len(timestamps) > 1:
        step = (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1)
        results |= {"step": step, "setup": timestamps[0] - start - step}
    return results


def measure_steps(task_name, level, dtype, round_count=3, step_count=8):
    """Time the steps of `discover`, interleaved with ungated passes on the same batches."""
    model = ibc.load_model()
    dtype = resolve_dtype(model, dtype)
    ungated_model = ibc.load_model(dtype=dtype).requires_grad_(False)
    task = TASKS[task_name](model)
    task = task.take(range(min(len(task), 64)))
    batches = list(islice(task.random_batches(PLAIN_RECIPES[level].batch_size), step_count + 1))

    def run_ungated_pass(tokens):
        hooks = [("blocks.0.hook_in", lambda h, hook: h.requires_grad_())]
        with ungated_model.hooks(fwd_hooks=hooks):
            ibc.next_token_logits(ungated_model, tokens).logsumexp(-1).sum().backward()

    def time_ungated_step(context):
        with context:
            durations = [time_call(run_ungated_pass, batch.tokens)[0] for batch in batches]
        return sum(durations[1:]) / step_count  # The first pass is a warm-up.

    def time_discovery_step():
        timestamps = []
        options = {"noise": "gaussian", "steps": step_count + 1, "dtype": dtype}
        ibc.discover(
            model,
            task,
            level,
            progress=lambda _: timestamps.append(get_synchronized_time()),
            **options,
        )
        return (timestamps[-1] - timestamps[0]) / step_count

    timings = [
        (
            time_discovery_step(),
            time_ungated_step(nullcontext()),
            time_ungated_step(ibc.frozen(ungated_model, dtype)),
        )
        for _ in range(round_count)
    ]
    step, ungated, optimized = map(median, zip(*timings, strict=True))
    return {"step": step, "ungated": ungated, "optimized": optimized}


def measure_gated_passes(dtype, round_count=5):
    """Time a gated forward and backward pass on four IOI prompts, for heads and for edges."""
    model = ibc.load_model()
    task = ibc.ioi(model)
    batches = list(islice(task.random_batches(4), 6))

    def run_passes(level):
        gates = torch.full((task.graph.size(level),), 0.7, requires_grad=True)
        for batch, ablation_values in zip(batches, ablation_batches, strict=True):
            logits = gated_logits(model, batch.tokens, ablation_values, level, gates)
            logits.logsumexp(-1).sum().backward()

    with ibc.frozen(model, resolve_dtype(model, dtype)):
        ablation_batches = list(map(ibc.noise.corrupted(model, task, "edge"), batches))
        timings = [
            [time_call(run_passes, level)[0] for level in ("node", "edge")]
            for _ in range(round_count)
        ]
    return [median(seconds) / len(batches) for seconds in zip(*timings, strict=True)]


def measure_edge_acdc():
    model = ibc.load_model()
    return time_call(ibc.discover, model, ibc.greater_than(model), "edge", "acdc", progress=False)[
        0
    ]


def measure_reference_step():
    return time_reference_step(ibc.load_model())


def run_transformer_lens_eap(model, task):
    """Score edges with TransformerLens. It takes the gradient on its second input."""
    name_templates = {"embed": "input", "attn_head_out": "a{0}.h{1}", "logits": "logits"}
    name_templates |= {f"{port}_input": f"a{{0}}.h{{1}}<{port}>" for port in "qkv"}
    name_templates |= dict.fromkeys(["mlp_in", "mlp_out"], "m{0}")
    (correct_token,) = task.answer_tokens[0]
    (wrong_token,) = task.wrong_tokens[0]
    seconds, result = time_call(
        attribution_patch,
        model,
        *map(torch.tensor, (task.corrupted_tokens, task.tokens)),
        lambda logits: logits[0, -1, correct_token] - logits[0, -1, wrong_token],
        EdgeAttributionConfig("edge"),
    )
    scores = Counter()
    for nodes, score in result.edge_scores.items():
        names = [name_templates[node.kind].format(node.layer, node.head) for node in nodes]
        scores["->".join(names)] += score
    return seconds, pd.Series(scores).abs()


def measure_peers(task_name, python):
    """Run EAP and ten evaluations in float32, on 32 equal-length prompts, in each library."""
    model = ibc.load_model(device="cpu")
    task = TASKS[task_name](model)
    task = task.take(next(batch.rows for batch in task.batches(32) if len(batch.rows) == 32))
    options = {"dtype": torch.float32, "progress": False}
    eap_seconds, run = min(
        (time_call(ibc.discover, model, task, "edge", "eap", **options) for _ in range(2)),
        key=lambda timing: timing[0],
    )
    evaluation_seconds, table = time_call(ibc.compare, model, task, {"": run}, CIRCUIT_SIZES)
    with TemporaryDirectory() as directory:
        path = Path(directory) / "task.json"
        task.save(path)
        script = Path(__file__).with_name("auto_circuit_peer.py")
        output_path = Path(directory) / "results.json"
        subprocess.run([python, script, path, json.dumps(CIRCUIT_SIZES), output_path], check=True)
        peer_results = json.loads(output_path.read_text())
    lens_seconds, lens_scores = run_transformer_lens_eap(model, task.take([0]))
    first_prompt_scores = ibc.discover(model, task.take([0]), "edge", "eap", **options).scores

    def compute_max_difference(scores, peer_scores):
        differences = scores / scores.max() - peer_scores[scores.index] / peer_scores.max()
        return float(differences.abs().max())

    return {
        "EAP": [
            eap_seconds,
            peer_results["eap"],
            compute_max_difference(run.scores, pd.Series(peer_results["scores"])),
        ],
        "evaluation": [
            evaluation_seconds,
            peer_results["evaluate"],
            (table.metric - peer_results["metrics"]).abs().max(),
        ],
        "lens": [
            eap_seconds,
            lens_seconds * len(task),
            compute_max_difference(first_prompt_scores, lens_scores),
        ],
    }


def measure_xl():
    """Time each stage of the workflow on a random model with GPT-2 XL's dimensions."""
    config = transformers.GPT2Config(
        n_embd=1600, n_layer=48, n_head=25, architectures=["GPT2LMHeadModel"]
    )
    model = TransformerBridge.boot_transformers(
        "random-xl",
        hf_model=transformers.GPT2LMHeadModel(config).eval(),
        tokenizer=transformers.AutoTokenizer.from_pretrained("gpt2"),
    )
    train, test = ibc.greater_than(model, n=32).split()
    timestamps = []
    results = {}

    @contextmanager
    def time_stage(name):
        start = get_synchronized_time()
        yield
        results[name] = get_synchronized_time() - start, get_peak_memory_gb()

    with time_stage("set-up on 24 prompts, and 6 steps"):
        options = {"noise": "gaussian", "steps": 6}
        run = ibc.discover(
            model,
            train,
            "edge",
            progress=lambda _: timestamps.append(get_synchronized_time()),
            **options,
        )
    results["one of those steps"] = (timestamps[-1] - timestamps[0]) / 5, get_peak_memory_gb()
    with time_stage(f"selecting 50,000 of {len(run.values):,} edges"):
        circuit = run.circuit(50_000)
    with time_stage("evaluating on 8 prompts"):
        ibc.evaluate(model, test, circuit)
    with TemporaryDirectory() as directory:
        with time_stage("saving and opening the run"):
            run.save(Path(directory) / "run")
            ibc.load_run(Path(directory) / "run")
        with time_stage("saving and opening the circuit"):
            circuit.save(Path(directory) / "circuit.json")
            ibc.load_circuit(Path(directory) / "circuit.json")
    with time_stage("drawing the circuit and the run"):
        render_png(circuit.plot())
        render_png(run.plot())
    with time_stage("EAP on 8 prompts"):
        ibc.discover(model, test, "edge", "eap", progress=False)
    return results


if __name__ == "__main__":
    function, arguments, keywords = json.loads(sys.argv[1])
    print(json.dumps(globals()[function](*arguments, **keywords)))
