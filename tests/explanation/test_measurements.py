"""Compare each measurement of an explanation with a slow, independent implementation."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from transformer_lens.tools.analysis.logit_lens import logit_readout

import ibc_lite as ibc
from ibc_lite.evaluation import Evaluator
from ibc_lite.evaluation.answer_metric import compute_answer_metric
from ibc_lite.evaluation.patching import build_token_gates, close_gates
from ibc_lite.explanation import attribution
from ibc_lite.explanation.grouping import Group, build_link_patch
from ibc_lite.explanation.link_patching import LinkTarget
from ibc_lite.explanation.patch_runner import Patch
from ibc_lite.explanation.pipeline import iter_explanation
from ibc_lite.graph import get_layer, parse_head
from ibc_lite.model.forward import cache_activations, next_token_logits
from ibc_lite.utils.progress import run_to_completion
from tests.support import oracle, tiny_models
from tests.support.explanations import build_full_circuit


@pytest.fixture(scope="module")
def hf_model():
    return tiny_models.build_hf_model(tiny_models.build_gpt2_config())


def build_partial_circuit(model, level):
    """Return the full circuit without one head or one edge."""
    excluded = "a0.h1" if level == "node" else "a0.h0->a1.h0<v>"
    return build_full_circuit(model, level).without(excluded)


@pytest.mark.parametrize("level", ["node", "edge"])
def test_importance_matches_oracle_finite_differences(
    shared_tiny_model, hf_model, level, monkeypatch
):
    monkeypatch.setattr(attribution, "GRADIENT_GATE_VALUES", (0.6,))
    task = tiny_models.build_solved_task(shared_tiny_model, [4])
    circuit = build_partial_circuit(shared_tiny_model, level)
    explanation = ibc.explain(shared_tiny_model, task, circuit)
    tokens = task.tokens[0]
    components = set(circuit.parts) - {"m0"}
    _, corrupted_outputs = oracle.run_forward(hf_model, task.corrupted_tokens[0])
    total_effect = explanation.evaluation.full - explanation.evaluation.empty

    def compute_metric(component, position, gate_value):
        gates = {name: torch.full((len(tokens),), 0.6) for name in components}
        gates[component][position] = gate_value
        logits = oracle.run_circuit(
            hf_model, tokens, corrupted_outputs, set(circuit.components), level, gates
        )
        return task.score(logits[None], [0]).item() / total_effect

    for component in components:
        expected = []
        for position in range(5):
            upper = compute_metric(component, position, 0.61)
            lower = compute_metric(component, position, 0.59)
            expected.append(abs(upper - lower) / 0.02)
        importance = explanation.card(component).importance.tolist()
        assert importance == pytest.approx(expected, rel=0.02, abs=1e-3)


@pytest.mark.parametrize("level", ["node", "edge"])
@pytest.mark.parametrize("use_kv_cache", [True, False])
def test_group_and_link_effects_match_oracle(level, use_kv_cache):
    model = tiny_models.build_gpt2(layers=3)
    hf_model = tiny_models.build_hf_model(tiny_models.build_gpt2_config(3))
    sample = tiny_models.build_solved_task(model, [4] * 24)
    rows = [row for row, tokens in enumerate(sample.tokens) if len(set(tokens)) == 5]
    task = sample.take(rows[:12])
    if not use_kv_cache:  # Any custom hook disables the KV cache.
        model.add_hook("blocks.0.hook_in", lambda activation, hook: activation)
    circuit = build_partial_circuit(model, level)
    explanation = ibc.explain(model, task, circuit)
    assert explanation.n_prompts == 12
    assert len(explanation.groups) >= 2
    assert len(explanation.links) >= 1

    def compute_metric(*patches):
        components = set(circuit.components)
        return oracle.compute_mean_logit_diff(hf_model, task, components, level, patches)

    empty = oracle.compute_mean_logit_diff(hf_model, task, set(), level)
    total_effect = oracle.compute_mean_logit_diff(hf_model, task) - empty
    unpatched = compute_metric()
    groups = explanation.groups.set_index("name")
    for group in groups.itertuples():
        patched = compute_metric((group.parts, group.at, None))
        assert group.effect == pytest.approx((unpatched - patched) / total_effect, abs=1e-4)
        assert group.metric == pytest.approx(patched, abs=1e-4)
        assert group.faithfulness == pytest.approx((patched - empty) / total_effect, abs=1e-4)
    for source, target, port, effect in explanation.links.itertuples(index=False):
        ends = [groups.loc[name, ["parts", "at"]] for name in (source, target)]
        patched = oracle.compute_link_logit_diff(hf_model, task, circuit, *ends, port)
        assert effect == pytest.approx((unpatched - patched) / total_effect, abs=1e-4)

    later_sources = task.graph.sources[task.graph.sources.index("m0") + 1 :]
    ungrouped_patches = []
    for position in range(5):
        grouped = sum(groups[groups["at"] == position]["parts"], [])
        ungrouped_patches.append((set(later_sources) - set(grouped), position, None))
    expected = (compute_metric(*ungrouped_patches) - empty) / total_effect
    assert explanation.alone.faithfulness == pytest.approx(expected, abs=1e-4)


def test_gpt2_group_and_link_effects_match_oracle(gpt2):
    task = ibc.ioi(gpt2, n=1, twins="flipped")
    circuit = ibc.canonical_circuit(gpt2, "ioi")
    explanation = ibc.explain(gpt2, task, circuit)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    groups = explanation.groups.set_index("name")
    evaluation = explanation.evaluation
    total_effect = evaluation.full - evaluation.empty
    source, target, port, link_effect = explanation.links.iloc[0]
    ends = [groups.loc[name, ["parts", "at"]] for name in (source, target)]
    patches = [(*ends[0], None)]
    metrics = [
        oracle.compute_mean_logit_diff(hf_model, task, set(circuit.components), "node", patches),
        oracle.compute_link_logit_diff(hf_model, task, circuit, *ends, port),
    ]
    expected = [(evaluation.metric - metric) / total_effect for metric in metrics]
    assert [groups.at[source, "effect"], link_effect] == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("error:.*never fired")
@pytest.mark.parametrize("level", ["node", "edge"])
@pytest.mark.parametrize(("port", "position"), [("v", 2), ("k", 3), ("v", 4), ("q", 1), ("", 1)])
def test_link_changes_its_target_only_at_the_target_position(level, port, position):
    model = tiny_models.build_gpt2(layers=4)
    hf_model = tiny_models.build_hf_model(tiny_models.build_gpt2_config(4))
    task = tiny_models.build_solved_task(model, [4])
    circuit = build_partial_circuit(model, level)
    components = ("a1.h0", "a2.h1", "a3.h0") if port else ("m1", "m2")
    source, target = (
        Group(*end, None, "", "", ()) for end in [(("m0",), 1), (components, position)]
    )
    runner = ibc.explain(model, task, circuit).runner
    with ibc.frozen(model):
        patch = build_link_patch(task.graph, source, target, port)
        (result,) = run_to_completion(runner.iter_patch_results([patch], [0]), "", show=False)

    expected = oracle.compute_link_logit_diff(
        hf_model, task, circuit, (["m0"], 1), (components, position), port
    )
    unpatched = oracle.compute_mean_logit_diff(hf_model, task, set(circuit.components), level)
    assert result.decreases[0] == pytest.approx(unpatched - expected, abs=1e-4)
    unrestricted = oracle.compute_mean_logit_diff(
        hf_model, task, set(circuit.components), level, [(["m0"], 1, patch.target.inputs)]
    )
    assert (abs(unrestricted - expected) > 1e-3) == (port in ("k", "v"))


@pytest.mark.parametrize("metric", ["logit_diff", "log_odds"])
@pytest.mark.parametrize(
    "build_model", [tiny_models.build_gpt2, tiny_models.build_normed_output_model]
)
def test_answer_metric_equals_the_metric_of_all_logits(build_model, metric):
    model = build_model()
    answers = [["a", "b"], ["c"]]
    task = ibc.Task.from_prompts(
        model, ["a b", "c d"], answers, ["e", "a"], metric=metric, exact=True
    )
    run_pass = partial(next_token_logits, model, torch.tensor(task.tokens))
    with ibc.frozen(model):
        metrics = compute_answer_metric(task, [0, 1], run_pass)
        assert metrics == pytest.approx(task.score(run_pass(), [0, 1]), abs=1e-5)


def test_grouped_query_link_does_not_act_through_heads_outside_its_target():
    model = tiny_models.build_grouped_query_model()
    task = tiny_models.build_solved_task(model, [4])
    runner = ibc.explain(model, task, build_full_circuit(model, "node")).runner
    patch = Patch(["m0"], 1, LinkTarget(["a1.h1"], 4, ["a1.h0<v>"]))
    with ibc.frozen(model):
        (result,) = run_to_completion(runner.iter_patch_results([patch], [0]), "", show=False)

    # The path patch changes both heads of the key-value group. Only the second one is then used.
    tokens = torch.tensor(task.tokens)
    hook_name = "blocks.1.attn.hook_z"
    with cache_activations(model, [hook_name]) as cache:
        gates = build_token_gates(runner.circuit, tokens.shape, per_edge=True)
        close_gates(gates, task.graph, 0, ["m0"], [1], ["a1.h0<v>"])
        corrupted = ibc.noise.record(model, torch.tensor(task.corrupted_tokens), "edge")
        ibc.hooks.gated_logits(model, tokens, corrupted, *gates)

    def patch_second_head(z, hook):
        z[:, -1, 1] = cache[hook_name][:, -1, 1]

    with torch.no_grad():
        patched = model.run_with_hooks(tokens, fwd_hooks=[(hook_name, patch_second_head)])
        expected = task.score(model(tokens)[:, -1], [0]) - task.score(patched[:, -1], [0])
    assert abs(expected) > 1e-3
    assert result.decreases[0] == pytest.approx(expected.item(), abs=1e-4)


def test_attention_with_and_without_a_link_is_over_the_same_prompts(shared_tiny_model):
    # Only the first prompt has a match for position 2.
    labels = {"x": [1, 1], "y": [3, 2]}
    task = ibc.Task.from_prompts(shared_tiny_model, ["a b c d", "e f g"], labels=labels)
    circuit = build_full_circuit(shared_tiny_model, "node")
    explanation = ibc.explain(shared_tiny_model, task, circuit, row=0)
    # No edge runs from the last MLP to this head, so the patch changes nothing.
    patch = Patch(["m1"], 2, LinkTarget(["a1.h0"], 4, ["a1.h0<k>"]))
    with ibc.frozen(shared_tiny_model):
        generator = explanation.runner.iter_patch_results([patch], [0, 1])
        (result,) = run_to_completion(generator, "", show=False)
    unpatched = explanation.statistics.attention[task.graph.heads.index("a1.h0"), 4]
    assert torch.stack(result.attention).mean(dim=0) == pytest.approx(unpatched, abs=1e-5)
    assert list(result.decreases) == [0]


def test_variable_effects_match_oracle():
    model = tiny_models.build_gpt2(layers=3)
    hf_model = tiny_models.build_hf_model(tiny_models.build_gpt2_config(3))
    sample = tiny_models.build_solved_task(model, [4] * 16)
    task = sample.take([len(set(tokens)) == 5 for tokens in sample.tokens]).take(range(8))
    pairs = list(zip(task.tokens, task.corrupted_tokens, strict=True))
    counterfactuals = {
        "start": [corrupted[:3] + tokens[3:] for tokens, corrupted in pairs],
        "end": [None] + [tokens[:3] + corrupted[3:] for tokens, corrupted in pairs[1:]],
    }
    task = replace(task, counterfactual_tokens=counterfactuals)
    stages = []
    evaluator = Evaluator(model, task, "node", use_cache=True, use_token_gates=True)
    with ibc.frozen(model):
        circuit = build_partial_circuit(model, "node")
        generator = iter_explanation(evaluator, circuit, 0, on_stage=stages.append)
        explanation = run_to_completion(generator, "", show=False)
    assert [len(stage.group_links) for stage in stages] == [0, len(explanation.group_links)]
    assert all(link.source.variable_effects for link in explanation.group_links)

    for variable, rows in {"start": range(8), "end": range(1, 8)}.items():
        subset = task.take(rows)
        clean = oracle.compute_mean_logit_diff(hf_model, subset)
        total_effect = clean - oracle.compute_mean_logit_diff(hf_model, subset, set())
        source_task = replace(subset, corrupted_tokens=subset.counterfactual_tokens[variable])
        for group in explanation.group_names:
            patches = [(group.components, group.position, None)]
            patched = oracle.compute_mean_logit_diff(hf_model, source_task, patches=patches)
            expected = (clean - patched) / total_effect
            assert group.variable_effects[variable] == pytest.approx(expected, abs=1e-4)
    assert any(group.carries for group in explanation.group_names)


def test_link_attention_matches_manual_patch(gpt2, ioi_explanation):
    link = next(
        link
        for link in ioi_explanation.group_links
        if link.port == "q" and "a9.h9" in link.target.components
    )
    task = ioi_explanation.task
    graph = task.graph
    link_edges = [
        f"{source}->{target}<q>"
        for source in link.source.components
        for target in link.target.components
        if get_layer(source) < get_layer(target)
    ]
    open_gates = torch.ones(graph.size("edge"))
    patched_gates = open_gates.index_fill(0, torch.tensor(graph.indices("edge", link_edges)), 0)
    ablated_heads = ioi_explanation.circuit.complement().components
    rows = ioi_explanation.runner.prompts.analysis_rows

    attention_sum = torch.zeros(2)
    for row in rows:
        tokens = torch.tensor([task.tokens[row]])
        corrupted = ibc.noise.record(gpt2, torch.tensor([task.corrupted_tokens[row]]), "edge")
        source_gates = torch.ones(len(graph.sources), *tokens.shape)
        source_gates[[graph.sources.index(head) for head in ablated_heads]] = 0
        for index, gates in enumerate((open_gates, patched_gates)):
            with (
                torch.no_grad(),
                ibc.frozen(gpt2),
                ibc.hooks.gate_edges(gpt2, gates, corrupted, source_gates),
            ):
                _, cache = gpt2.run_with_cache(tokens, names_filter=lambda name: "pattern" in name)
            for layer, head in map(parse_head, link.target.components):
                pattern = cache[f"blocks.{layer}.attn.hook_pattern"]
                attention_sum[index] += pattern[0, head, -1, task.labels[row]["IO"][0]]
    expected = attention_sum / len(rows) / len(link.target.components)
    io_attention = link.attention[:, task.labels[ioi_explanation.row]["IO"][0]]
    assert io_attention.tolist() == pytest.approx(expected.tolist(), abs=0.02)
    assert expected[0] > expected[1] + 0.1


def test_card_tokens_match_transformer_lens_logit_lens(gpt2):
    task = ibc.ioi(gpt2, n=1, twins="flipped")
    card = ibc.explain(gpt2, task, build_full_circuit(gpt2, "node")).card("9.9")
    clean = ibc.noise.record(gpt2, torch.tensor(task.tokens))
    corrupted = ibc.noise.record(gpt2, torch.tensor(task.corrupted_tokens))
    hook_name = "blocks.9.attn.hook_z"
    delta = (clean[hook_name] - corrupted[hook_name])[0, -1, 9] @ gpt2.W_O[9, 9]
    delta_logits, bias_logits = logit_readout(gpt2, torch.stack([delta, 0 * delta])).values
    assert card.writes.raises[0] == gpt2.to_string((delta_logits - bias_logits).argmax()).strip()
    assert card.writes.raises[0] == task.answers[0][0].strip()
    assert card.writes.answer > 1 > -1 > card.writes.rival


@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff"])
@pytest.mark.parametrize(
    "build_model",
    [
        tiny_models.build_gpt2,
        tiny_models.build_parallel_model,
        tiny_models.build_grouped_query_model,
    ],
)
def test_direct_effects_sum_to_clean_minus_corrupted_metric(build_model, metric):
    model = build_model()
    task = tiny_models.build_solved_task(model, [4], metric=metric)
    with torch.no_grad():
        logits = model(torch.tensor([task.tokens[0], task.corrupted_tokens[0]]))[:, -1]
    clean_metric, corrupted_metric = task.score(logits, [0, 0]).tolist()
    for level in ("node", "edge"):
        effects = ibc.explain(model, task, build_partial_circuit(model, level)).direct_effects
        assert list(effects.index) == task.graph.sources
        assert effects.sum() == pytest.approx(clean_metric - corrupted_metric, rel=0.01)


def test_each_direct_effect_matches_oracle(shared_tiny_model, hf_model):
    task = tiny_models.build_solved_task(shared_tiny_model, [4])
    circuit = build_full_circuit(shared_tiny_model, "node")
    effects = ibc.explain(shared_tiny_model, task, circuit).direct_effects
    _, corrupted_outputs = oracle.run_forward(hf_model, task.corrupted_tokens[0])

    def compute_logit_diff(clean_fractions):
        def interpolate_output(source, target, output):
            if target != "logits":
                return output
            return torch.lerp(corrupted_outputs[source], output, clean_fractions[source])

        logits, _ = oracle.run_forward(hf_model, task.tokens[0], interpolate_output)
        return (logits[task.answer_tokens[0][0]] - logits[task.wrong_tokens[0][0]]).item()

    # Integrate each source's finite differences from the corrupted run to the clean run.
    for source in corrupted_outputs:
        expected = 0
        for fraction in torch.linspace(0.025, 0.975, 20).tolist():
            fractions = dict.fromkeys(corrupted_outputs, fraction)
            upper = compute_logit_diff(fractions | {source: fraction + 0.025})
            lower = compute_logit_diff(fractions | {source: fraction - 0.025})
            expected += upper - lower
        assert effects[source] == pytest.approx(expected, abs=0.01)


def test_gpt2_direct_effects_sum_to_total_effect(gpt2, ioi_explanation):
    task = ioi_explanation.task.take(ioi_explanation.runner.prompts.analysis_rows)
    evaluation = ibc.evaluate(gpt2, task, ibc.Circuit.from_components(gpt2, [], "edge"))
    total_effect = evaluation.full - evaluation.empty
    assert ioi_explanation.direct_effects.sum() == pytest.approx(total_effect, abs=0.01)


@pytest.mark.parametrize(
    "build_model", [tiny_models.build_normed_output_model, tiny_models.build_post_norm_model]
)
def test_direct_effects_are_nan_without_additive_residual_stream(build_model):
    model = build_model()
    task = tiny_models.build_solved_task(model, [4] * 12)
    explanation = ibc.explain(model, task, build_full_circuit(model, "node"))
    assert explanation.direct_effects.isna().all()
    assert explanation.table.dropna(subset="at")["direct_effect"].isna().all()
    assert explanation.table["at"].notna().all()
    assert explanation.links.empty
    assert "not measured" in explanation.card("a1.h0").html()
    assert explanation.plot().axes
    with pytest.raises(ValueError, match="Cannot gate the edges"):
        ibc.explain(model, task, build_full_circuit(model, "edge"))


def test_direct_effects_are_nan_for_non_differentiable_metric(shared_tiny_model):
    def compute_accuracy(logits, answer_mask, wrong_mask):
        return ((logits * answer_mask).sum(-1) > (logits * wrong_mask).sum(-1)).float()

    task = tiny_models.build_solved_task(shared_tiny_model, metric=compute_accuracy)
    circuit = build_full_circuit(shared_tiny_model, "node")
    assert ibc.explain(shared_tiny_model, task, circuit).direct_effects.isna().all()


@torch.no_grad()
def test_read_position_has_largest_value_delta_with_grouped_queries():
    sizes = tiny_models.SIZE_CONFIG | {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(intermediate_size=32, **sizes, **tiny_models.TOKEN_CONFIG)
    model = tiny_models.build_bridge(config, "grouped")
    hf_model = tiny_models.build_hf_model(config)
    task = tiny_models.build_solved_task(model, [8])
    hf_model.set_attn_implementation("eager")
    tokens = torch.tensor(task.tokens + task.corrupted_tokens)
    outputs = hf_model(tokens, output_attentions=True, output_hidden_states=True)

    table = ibc.explain(model, task, build_full_circuit(model, "node")).table.dropna(subset="reads")
    assert len(table) >= 8
    for row in table.itertuples():
        layer, head = parse_head(row.component)
        block = hf_model.model.layers[layer]
        all_values = block.self_attn.v_proj(block.input_layernorm(outputs.hidden_states[layer]))
        values, corrupted_values = all_values.view(2, 9, 2, -1)[:, :, head // 2]
        attention, corrupted_attention = outputs.attentions[layer][:, head, row.at, :, None]
        deltas = attention * values - attention.minimum(corrupted_attention) * corrupted_values
        assert row.reads == 1 + deltas.norm(dim=-1)[1:].argmax()
        assert row.attention == pytest.approx(attention[row.reads].item(), abs=1e-4)
