import gc
import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers

import ibc_lite as ibc
from ibc_lite.ablation.registry import ABLATIONS
from ibc_lite.discovery.discover import METHODS
from tests.support import oracle, tiny_models

LEVELS = ["node", "edge"]


def build_random_circuit(model, task, level, fraction, seed=0):
    run = ibc.discover(model, task, level, "random", seed=seed)
    return run.circuit(round(fraction * len(run.values)))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("ablation", ["corrupted", "mean"])
@pytest.mark.parametrize("seed", range(3))
def test_evaluate_matches_oracle_on_tiny_models(level, ablation, seed):
    model = tiny_models.build_gpt2(layers=3, seed=seed)
    hf_model = tiny_models.build_hf_model(tiny_models.build_gpt2_config(3), seed)
    lengths = (2, 4, 4, 7) * 3 if ablation == "corrupted" else (4,) * 16
    task = tiny_models.build_solved_task(model, lengths, seed)
    circuit = build_random_circuit(model, task, level, 0.6, seed)
    result = ibc.evaluate(model, task, circuit, ablation)
    kl, metric = oracle.evaluate_circuit(hf_model, task, circuit.components, level, ablation)
    _, empty = oracle.evaluate_circuit(hf_model, task, [], level, ablation)
    _, full = oracle.evaluate_circuit(
        hf_model, task, build_random_circuit(model, task, level, 1).components, level
    )
    assert (result.kl, result.metric) == pytest.approx((kl, metric), abs=1e-5)
    assert result.faithfulness == pytest.approx((metric - empty) / (full - empty), rel=1e-2)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("build_task", [ibc.ioi, ibc.greater_than])
def test_evaluate_matches_oracle_on_gpt2(gpt2, build_task, level):
    hf_model = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    task = build_task(gpt2, n=2)
    circuit = build_random_circuit(gpt2, task, level, 0.7)
    result = ibc.evaluate(gpt2, task, circuit)
    assert result.kl > 0.01
    expected = oracle.evaluate_circuit(hf_model, task, circuit.components, level)
    assert (result.kl, result.metric) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("ablation", ["corrupted", "mean", "shuffled"])
def test_full_circuit_has_zero_kl_and_empty_circuit_does_not(tiny_model, level, ablation):
    task = tiny_models.build_solved_task(tiny_model)
    full_result = ibc.evaluate(
        tiny_model, task, build_random_circuit(tiny_model, task, level, 1), ablation
    )
    empty_result = ibc.evaluate(
        tiny_model, task, build_random_circuit(tiny_model, task, level, 0), ablation
    )
    assert (full_result.kl, full_result.faithfulness) == pytest.approx((0, 1), abs=1e-4)
    assert empty_result.kl > 1e-3
    assert (empty_result.faithfulness, empty_result.ablation) == (0, ablation)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_batched_result_equals_mean_of_single_prompt_results(tiny_model, level, side):
    tiny_model.tokenizer.padding_side = side
    task = tiny_models.build_task(tiny_model)
    circuit = build_random_circuit(tiny_model, task, level, 0.5)
    single_prompt_kls = [
        ibc.evaluate(tiny_model, task.take([row]), circuit).kl for row in range(len(task))
    ]
    assert ibc.evaluate(tiny_model, task, circuit).kl == pytest.approx(
        sum(single_prompt_kls) / len(task), abs=1e-6
    )


def test_task_without_corrupted_prompts_defaults_to_shuffled_ablation(tiny_model, task):
    unanswered_task = ibc.Task.from_prompts(tiny_model, task.prompts)
    circuit = build_random_circuit(tiny_model, task, "node", 0.5)
    result = ibc.evaluate(tiny_model, unanswered_task, circuit)
    assert result.ablation == "shuffled"
    assert result.kl == ibc.evaluate(tiny_model, task, circuit, "shuffled").kl
    assert math.isnan(result.metric)
    with pytest.raises(ValueError, match="no corrupted prompts"):
        ibc.evaluate(tiny_model, unanswered_task, circuit, "corrupted")


@pytest.mark.parametrize("ablation", ["corrupted", "shuffled", "gaussian", "mean"])
def test_ablation_values_exclude_the_evaluated_prompt(tiny_model, ablation):
    """With two distinct prompts, every ablation must use the other one, despite duplicates."""
    task = ibc.Task.from_prompts(tiny_model, ["a b c", "d e f"], corrupted=["d e f", "a b c"])
    task = task.take([0, 0, 0, 1])
    circuit = build_random_circuit(tiny_model, task, "edge", 0.5)
    expected = ibc.evaluate(tiny_model, task, circuit, "corrupted").kl
    assert ibc.evaluate(tiny_model, task, circuit, ablation).kl == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("ablation", ["corrupted", "shuffled", "mean"])
def test_result_is_independent_of_row_order(tiny_model, task, ablation):
    circuit = build_random_circuit(tiny_model, task, "edge", 0.5)
    reversed_task = task.take(range(11, -1, -1))
    first, second = (
        ibc.evaluate(tiny_model, rows, circuit, ablation) for rows in (task, reversed_task)
    )
    assert (first.kl, first.metric) == pytest.approx((second.kl, second.metric), abs=1e-6)


def test_accuracy_is_fraction_with_positive_logit_diff(tiny_model, task):
    hf_model = tiny_models.build_hf_model(tiny_models.build_gpt2_config())
    circuit = build_random_circuit(tiny_model, task, "edge", 0.3)

    def compute_accuracy(names):
        rows = [
            oracle.evaluate_circuit(hf_model, task.take([row]), names, "edge")
            for row in range(len(task))
        ]
        return sum(metric > 0 for _, metric in rows) / len(task)

    result = ibc.evaluate(tiny_model, task, circuit)
    all_edges = build_random_circuit(tiny_model, task, "edge", 1).components
    assert result.accuracy == pytest.approx(compute_accuracy(circuit.components))
    assert result.full_accuracy == pytest.approx(compute_accuracy(all_edges))
    assert f"{result.accuracy:.0%}" in result._repr_html_()


def test_constant_answer_task_has_undefined_faithfulness(gpt2):
    slots = {"a": ["keys", "dogs", "books", "cars"], "b": ["table", "door", "house", "tree"]}
    task = ibc.Task.from_template(gpt2, "The {a} near the {b}", slots, " are", " is")
    result = ibc.evaluate(gpt2, task, build_random_circuit(gpt2, task, "node", 0.2))
    assert result.full_accuracy == 1
    assert math.isnan(result.faithfulness)
    assert "all prompts have the same answer" in repr(result).splitlines()[0]
    run = ibc.discover(gpt2, task, steps=1, batch_size=1)
    assert "All prompts share their answer" in run.circuit(5).note


def create_zero_noise(model, task, level, seed):
    def draw_zeros(batch):
        recorded = ibc.noise.record(model, batch.tokens, level)
        return {name: 0 * activation for name, activation in recorded.items()}

    return draw_zeros


def test_custom_ablation_may_return_whole_cache_of_one_prompt(tiny_model):
    task = tiny_models.build_solved_task(tiny_model)
    circuit = ibc.Circuit.from_components(tiny_model, ["a1.h0"])

    def create_noise(model, task, level, seed):
        def record_zeros(batch):
            _, cache = model.run_with_cache(batch.tokens[:1])
            return {name: 0 * h for name, h in cache.items()}

        return record_zeros

    actual = ibc.explain(tiny_model, task, circuit, ablation=create_noise)
    expected = ibc.explain(tiny_model, task, circuit, ablation="zero")
    torch.testing.assert_close(actual.statistics.importance, expected.statistics.importance)


def test_custom_ablation_of_wrong_length_raises(tiny_model, task):
    def create_noise(model, task, level, seed):
        return lambda batch: ibc.noise.record(model, batch.tokens[:, 1:], level)

    circuit = ibc.Circuit.from_components(tiny_model, ["a1.h0"])
    with pytest.raises(ValueError, match="but the batch has 6 prompts of 4 tokens"):
        ibc.evaluate(tiny_model, task, circuit, create_noise)


def test_custom_function_is_accepted_as_ablation(tiny_model, task):
    hf_model = tiny_models.build_hf_model(tiny_models.build_gpt2_config())
    single_prompt_task = task.take([0])
    kept = ["a1.h0"]
    result = ibc.evaluate(
        tiny_model,
        single_prompt_task,
        ibc.Circuit.from_components(tiny_model, kept),
        create_zero_noise,
    )
    zero_values = {
        name: 0 * h
        for name, h in oracle.run_forward(hf_model, single_prompt_task.tokens[0])[1].items()
    }
    logits = oracle.run_circuit(hf_model, single_prompt_task.tokens[0], zero_values, kept, "node")
    assert result.metric == pytest.approx(
        single_prompt_task.score(logits[None], [0]).item(), abs=1e-5
    )
    assert result.ablation == "create_zero_noise()"
    with pytest.raises(TypeError, match=r"must take \(model, task, level, seed\)"):
        ibc.evaluate(
            tiny_model, task, build_random_circuit(tiny_model, task, "node", 0.5), lambda batch: {}
        )
    with pytest.raises(TypeError, match="returned a dict"):
        ibc.discover(tiny_model, task, noise=lambda model, task, level, seed: {})


def test_result_holds_no_autograd_graph(tiny_model):
    def get_first_logit(logits, right, wrong):
        assert not logits.requires_grad
        return logits[:, 0]

    task = tiny_models.build_task(tiny_model, metric=get_first_logit)
    result = ibc.evaluate(tiny_model, task, build_random_circuit(tiny_model, task, "edge", 0.5))
    assert not any(isinstance(value, torch.Tensor) for value in vars(result).values())
    assert result.full == pytest.approx(
        sum(tiny_model(torch.tensor([tokens]))[0, -1, 0].item() for tokens in task.tokens)
        / len(task),
        abs=1e-5,
    )


def test_compare_matches_evaluate(tiny_model, task):
    runs = {
        f"seed {index}": ibc.discover(tiny_model, task, "edge", "random", seed=index)
        for index in range(2)
    }
    table = ibc.compare(tiny_model, task, runs, ks=[10, 30])
    assert len(table) == 4
    for row in table.itertuples():
        result = ibc.evaluate(tiny_model, task, runs[row.run].circuit(row.k))
        assert (row.kl, row.metric) == (result.kl, result.metric)


def test_auc_equals_fraction_of_correctly_ordered_pairs(tiny_model, task):
    run = ibc.discover(tiny_model, task, "edge", "random")
    known_circuit = build_random_circuit(tiny_model, task, "edge", 0.3, seed=1)
    inside = run.scores[known_circuit.components]
    outside = run.scores.drop(known_circuit.components)
    pairs = [a > b for a in inside for b in outside]
    assert ibc.auc(run, known_circuit) == pytest.approx(sum(pairs) / len(pairs))


def test_staircase_auc_matches_decile_computation(gpt2):
    canonical = ibc.canonical_circuit(gpt2, "ioi")
    run = ibc.discover(gpt2, ibc.ioi(gpt2, n=2), method="random")
    corners = []
    for tenth in range(11):
        kept = set(run.circuit(round(14.4 * tenth)).components)
        true_positives = len(kept & set(canonical.components))
        corners.append(((len(kept) - true_positives) / 118, true_positives / 26))
    expected = sum((right[0] - left[0]) * left[1] for left, right in pairwise(corners))
    assert ibc.auc(run, canonical, staircase=True) == pytest.approx(expected)
    tied = replace(run, values=torch.ones(144))
    assert ibc.auc(tied, canonical) == 0.5
    assert ibc.auc(tied, canonical, staircase=True) == pytest.approx(0.45, abs=0.001)


def test_model_mismatch_error_names_both_models(tiny_model, task):
    other_model = tiny_models.build_gpt2("other", seed=1)
    circuit = build_random_circuit(tiny_model, task, "node", 0.5)
    with pytest.raises(ValueError, match="task was made for tiny .* the model is other"):
        ibc.evaluate(other_model, task, circuit)
    with pytest.raises(ValueError, match="circuit was made for tiny .* the model is other"):
        ibc.evaluate(other_model, tiny_models.build_task(other_model), circuit)


def test_invalid_arguments_raise_descriptive_errors(tiny_model, task):
    run = ibc.discover(tiny_model, task, method="random")
    with pytest.raises(TypeError, match=r"run\.circuit\(k\)"):
        ibc.evaluate(tiny_model, task, run)
    with pytest.raises(ValueError, match="ablation='resample' is not known"):
        ibc.evaluate(tiny_model, task, run.circuit(1), "resample")
    with pytest.raises(TypeError, match="Run.from_scores"):
        ibc.compare(tiny_model, task, {"mine": run.scores}, [1])
    with pytest.raises(ValueError, match="same level"):
        ibc.compare(
            tiny_model, task, {"a": run, "b": ibc.discover(tiny_model, task, "edge", "random")}, [1]
        )


@pytest.mark.parametrize(
    ("level", "options"),
    [(level, {"method": method}) for level in LEVELS for method in METHODS[level]]
    + [(level, {"noise": noise}) for level in LEVELS for noise in ABLATIONS],
)
def test_every_method_and_noise_works_with_every_ablation(tiny_model, task, level, options):
    step_options = (
        {"steps": 2} if "steps" in METHODS[level][options.get("method", "ib")].keywords else {}
    )
    run = ibc.discover(tiny_model, task, level, **options, **step_options)
    for ablation in ABLATIONS:
        empty_kl, full_kl = ibc.compare(tiny_model, task, {"": run}, [0, 10**6], ablation)["kl"]
        assert empty_kl > 1e-3 > 1e-5 > full_kl


def test_repeated_evaluation_leaks_no_tensors(tiny_model, task):
    def count_tensors_after(count):
        for _ in range(count):
            results.append(ibc.evaluate(tiny_model, task, circuit))
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    results = []
    circuit = build_random_circuit(tiny_model, task, "edge", 0.5)
    assert count_tensors_after(2) == count_tensors_after(5)


def test_autocast_does_not_change_result(tiny_model, task):
    circuit = build_random_circuit(tiny_model, task, "edge", 0.5)
    with torch.autocast("cpu", torch.bfloat16):
        inside = ibc.evaluate(tiny_model, task, circuit)
    assert inside.kl == ibc.evaluate(tiny_model, task, circuit).kl


def test_faithfulness_is_undefined_when_empty_circuit_matches_accuracy(gpt2):
    slots = {"a": range(11, 40), "b": range(12, 41)}
    get_answer, get_wrong_answer = (
        lambda words, offset=offset: f" {words['a'] + words['b'] + offset}" for offset in (0, 10)
    )
    addition_task = ibc.Task.from_template(
        gpt2, "{a} plus {b} equals", slots, get_answer, get_wrong_answer, "a", n=32
    )
    assert not ibc.evaluate(
        gpt2, addition_task, build_random_circuit(gpt2, addition_task, "node", 0.5)
    ).can_tell
    ioi = ibc.ioi(gpt2, n=16)
    assert ibc.evaluate(gpt2, ioi, ibc.canonical_circuit(gpt2, "ioi")).can_tell


@pytest.mark.parametrize("has_wrong_answers", [True, False])
def test_faithfulness_is_undefined_when_constant_answer_matches_accuracy(gpt2, has_wrong_answers):
    fruits = [(fruit, "a", "an") for fruit in ("pear", "plum", "lemon")]
    fruits += [(fruit, "an", "a") for fruit in ("apple", "orange")]
    slots = {("fruit", "right", "wrong"): fruits, "name": ["Anna", "Tom", "Kate", "Paul"]}
    template = "{name} likes the {fruit}, so {name} went out and bought"
    wrong = "{wrong}" if has_wrong_answers else None
    task = ibc.Task.from_template(gpt2, template, slots, "{right}", wrong, corrupt="fruit")
    result = ibc.evaluate(gpt2, task, build_random_circuit(gpt2, task, "node", 0.5))
    assert result.full_accuracy <= 0.6 and result.doubt.startswith("The model does not do")


def test_single_prompt_requires_large_effect_and_reports_sample_size(gpt2):
    prompt, corrupted_prompt = (f"The square root of {square} is" for square in (1444, 1369))
    root_task = ibc.Task.from_prompts(gpt2, [prompt], [" 38"], [" 37"], [corrupted_prompt])
    assert (
        "nothing to explain"
        in ibc.evaluate(gpt2, root_task, ibc.canonical_circuit(gpt2, "ioi")).doubt
    )
    result = ibc.evaluate(gpt2, ibc.ioi(gpt2, n=1), ibc.canonical_circuit(gpt2, "ioi"))
    assert result.can_tell and "one prompt" in repr(result) and "one prompt" in result._repr_html_()


def test_evaluations_with_nan_fields_are_equal(tiny_model):
    task = ibc.Task.from_prompts(tiny_model, ["a b c", "d e f"], corrupted=["g h i", "j k l"])
    circuit = ibc.Circuit.from_components(tiny_model, ["a0.h0"])
    first = ibc.evaluate(tiny_model, task, circuit)
    second = ibc.evaluate(tiny_model, task, circuit)
    assert math.isnan(first.metric)
    assert first == second
    assert len({first, second}) == 1
    assert first != ibc.evaluate(tiny_model, task, circuit.complement())
