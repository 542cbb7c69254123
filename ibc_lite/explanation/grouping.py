"""Group a circuit's components, and keep the groups and links that patching confirms."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import permutations
from math import copysign, nan
from statistics import mean
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ibc_lite.evaluation.evaluator import GateValues
from ibc_lite.evaluation.patching import build_token_gates
from ibc_lite.evaluation.results import Evaluation
from ibc_lite.explanation.attribution import ComponentStatistics
from ibc_lite.explanation.link_patching import LinkTarget
from ibc_lite.explanation.patch_runner import Patch, PatchResult, PatchRunner, iter_measurements
from ibc_lite.graph import Graph, get_layer, parse_target
from ibc_lite.tasks.alignment import MAX_ANALYSIS_PROMPTS
from ibc_lite.tasks.task import Batch
from ibc_lite.utils.progress import ProgressGenerator

# Importances and effects are in units of faithfulness. Effects are compared by absolute value.
MIN_IMPORTANCE = 0.008  # For a component at a position, or a path, to be a candidate.
MAX_TESTED_GROUPS = 16
MAX_TESTED_LINKS = 24
MIN_GROUP_EFFECT = 0.05
MIN_SAME_FORM_EFFECT = 0.025  # Of a group, on the prompts that have the reference prompt's form.
MIN_LINK_EFFECT = 0.1
MIN_STRONGEST_LINK_EFFECT = 0.025  # Lower, so that few groups have no outgoing link.

# A group must be tested on `MAX_ANALYSIS_PROMPTS` prompts, or on this fraction of the aligned ones.
MIN_TESTED_FRACTION = 0.75

# Components write a token if its median rank in their logit lens is in this top fraction.
TOP_RANK_FRACTION = 0.002
# Further answers are listed if they are among the lens's top tokens, with at least this z-score.
OUTLIER_TOKEN_COUNT = 3
MIN_OUTLIER_Z_SCORE = 5.5

# The write types of components at the last position, each with the name template of such heads.
# "That token" is the token that they read. A template's last word is the heads' role.
COPIES_ANSWER = "copies it to the answer"
SUPPRESSES_COPY = "lowers that token, which is the answer"
NAME_TEMPLATES = {
    COPIES_ANSWER: "{token} movers",
    "raises that token": "{token} movers",
    "raises the answer": "answer writers",
    "raises the answer and that token": "answer writers",
    "lowers the wrong answers": "answer writers",
    SUPPRESSES_COPY: "{token} suppressors",
    "lowers that token": "{token} suppressors",
    "lowers the answer and that token": "{token} suppressors",
    "lowers the answer": "answer suppressors",
}


@dataclass(frozen=True)
class Group:
    """The MLPs at one position, or heads with the same position, read position and role."""

    components: tuple[str, ...]  # Heads by decreasing importance; MLPs by layer.
    position: int
    read_position: int | None  # None for MLPs, and for heads that read no single position.
    attention_type: str  # Such as "previous token"; empty if no known type applies.
    write_type: str  # A key of `NAME_TEMPLATES`, or empty.
    written_tokens: tuple[int, ...]  # On the reference prompt.
    # The remaining fields describe the circuit with this group ablated at its position.
    effect: float = 0
    # Whether its path to the logits has most of the effect. Measured only without a `write_type`.
    is_direct: bool = False
    kl: float = 0
    metric: float = 0
    # The 95% interval of `effect`; NaN for under 8 prompts.
    effect_interval: tuple[float, float] = field(default=(nan, nan), compare=False)
    # By variable: the full model's decrease in faithfulness when the group is patched from that
    # variable's counterfactual. It is empty unless two or more variables matter.
    variable_effects: dict[str, float] = field(default_factory=dict, compare=False)
    carries: tuple[str, ...] = field(default=(), compare=False)  # The strongest variable first.

    @property
    def is_mlp_group(self) -> bool:
        """Whether the components are MLPs."""
        return self.components[0].startswith("m")


class Link(NamedTuple):
    """The direct paths from one group's output into one input of another group."""

    source: Group
    target: Group
    port: str  # "q", "k" or "v"; or "" for the input of MLPs.
    effect: float
    # For "q" and "k": the target's mean attention with the link, and with the link ablated.
    attention: Float[Tensor, "2 key"] | None


def build_component_table(runner: PatchRunner, statistics: ComponentStatistics) -> pd.DataFrame:
    """Return a row for each component and candidate position, by decreasing importance."""
    graph = runner.graph
    last_position = runner.prompts.reference_length - 1
    rows = []
    for component in runner.circuit.parts:
        importance = statistics.importance[graph.sources.index(component)]
        positions = (importance >= MIN_IMPORTANCE).nonzero().flatten().tolist()
        # A component that was selected for the circuit always has a row. At node level the MLPs
        # run without being selected.
        is_selected = runner.circuit.level == "edge" or component in graph.heads
        if is_selected and not positions:
            if importance.any():
                positions = [int(importance.argmax())]
            else:  # No path leads from this component to the logits.
                rows.append({"component": component, "importance": 0.0, "direct_effect": 0.0})

        for position in positions:
            row = {
                "component": component,
                "at": position,
                "importance": importance[position].item(),
                "direct_effect": statistics.direct_effects[component],
            }
            # Only outputs at the last position reach the logits directly.
            if position < last_position and statistics.contributions is not None:
                row["direct_effect"] = 0.0
            if component in graph.heads:
                head_index = graph.heads.index(component)
                read_position = statistics.find_read_position(head_index, position)
                if read_position is not None:
                    attention = statistics.attention[head_index, position, read_position]
                    row.update(reads=read_position, attention=attention.item())
            rows.append(row)
    columns = ["component", "at", "reads", "attention", "direct_effect", "importance"]
    table = pd.DataFrame(rows, columns=columns).astype({"at": "Int64", "reads": "Int64"})
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def iter_group_search(
    runner: PatchRunner, statistics: ComponentStatistics, table: pd.DataFrame
) -> ProgressGenerator[list[Group]]:
    """Ablate the most important groups, and return those with a large effect, in layer order.

    Args:
        runner: The circuit and its aligned prompts.
        statistics: The circuit's measurements.
        table: The result of `build_component_table`.
    """
    graph = runner.graph
    last_position = runner.prompts.reference_length - 1
    importance: dict[tuple[str, int], float] = {}
    clusters: dict[tuple[int, int | None, bool], list[str]] = defaultdict(list)
    for row in table[table["importance"] >= MIN_IMPORTANCE].to_dict("records"):
        component = row["component"]
        # The first MLP, and layer-0 heads that read their own position, extend the embedding.
        if get_layer(component) == 0 and (component == "m0" or row["reads"] == row["at"]):
            continue
        importance[component, row["at"]] = row["importance"]
        clusters[row["at"], row["reads"], component in graph.heads].append(component)

    candidates = []
    for (position, read_position, are_heads), components in clusters.items():
        subsets = [components if are_heads else sorted(components, key=get_layer)]
        if are_heads and position == last_position:
            yield 0
            subsets = _split_by_role(runner, statistics, components, read_position)
        for subset in subsets:
            candidates.append(build_group(runner, statistics, subset, position, read_position))
    candidates.sort(
        key=lambda group: -sum(importance[name, group.position] for name in group.components)
    )
    candidates = candidates[:MAX_TESTED_GROUPS]

    patches = [Patch(group.components, group.position) for group in candidates]
    results = yield from runner.iter_patch_results(patches, runner.prompts.rows)
    groups = []
    for group, result in zip(candidates, results, strict=True):
        if not _is_confirmed(runner, result):
            continue
        is_direct = False
        if group.position == last_position and statistics.contributions and not group.write_type:
            patch = Patch(
                group.components, last_position, LinkTarget((), last_position, ["logits"])
            )
            (direct,) = yield from runner.iter_patch_results([patch], runner.prompts.analysis_rows)
            is_direct = direct.effect / result.effect > 0.5
        groups.append(
            replace(
                group,
                effect=result.effect,
                is_direct=is_direct,
                kl=mean(result.kl),
                metric=mean(result.metric),
                effect_interval=runner.compute_interval(result.decreases),
            )
        )
    return sorted(
        groups, key=lambda group: (mean(map(graph.sources.index, group.components)), group.position)
    )


def _is_confirmed(runner: PatchRunner, result: PatchResult) -> bool:
    """Return whether a group has a large effect, on enough prompts and on the reference's form.

    A prompt has the reference prompt's form if all its positions match by index.
    """
    position_maps = runner.prompts.position_maps
    identity = position_maps[runner.prompts.reference_row]
    same_form = {
        row: value for row, value in result.decreases.items() if position_maps[row] == identity
    }
    return (
        abs(result.effect) >= MIN_GROUP_EFFECT
        and len(result.decreases)
        >= min(MAX_ANALYSIS_PROMPTS, MIN_TESTED_FRACTION * len(position_maps))
        and runner.compute_effect(same_form) * copysign(1, result.effect) >= MIN_SAME_FORM_EFFECT
    )


def _split_by_role(
    runner: PatchRunner,
    statistics: ComponentStatistics,
    heads: list[str],
    read_position: int | None,
) -> list[list[str]]:
    """Split heads at the last position into movers, writers, suppressors and the rest."""

    def find_role(components: list[str]) -> str:
        write_type, _ = _classify_write(runner, statistics, components, read_position)
        return NAME_TEMPLATES.get(write_type, "").rpartition(" ")[2]

    roles = {head: find_role([head]) for head in heads}
    # Heads that are too weak to classify individually are classified by their summed output.
    if unclassified := [head for head in heads if not roles[head]]:
        roles |= dict.fromkeys(unclassified, find_role(unclassified))
    heads_by_role = defaultdict(list)
    for head, role in roles.items():
        heads_by_role[role].append(head)
    return list(heads_by_role.values())


def build_group(
    runner: PatchRunner,
    statistics: ComponentStatistics,
    components: list[str],
    position: int,
    read_position: int | None,
) -> Group:
    """Return a group with its attention type and write type. Its effect is not measured yet.

    Args:
        runner: The circuit and its aligned prompts.
        statistics: The circuit's measurements.
        components: The group's heads, or its MLPs.
        position: The position at which they act.
        read_position: The position that the heads read, if there is one.
    """
    attention_type = ""
    if read_position is not None:
        attention_type = _classify_attention(
            runner, statistics, components, position, read_position
        )
    write_type = ""
    tokens: tuple[int, ...] = ()
    if position == runner.prompts.reference_length - 1:
        write_type, tokens = _classify_write(runner, statistics, components, read_position)
    return Group(tuple(components), position, read_position, attention_type, write_type, tokens)


def _classify_attention(
    runner: PatchRunner, statistics: ComponentStatistics, heads: list[str], query: int, key: int
) -> str:
    """Return the known type of the heads' attention from `query` to `key`, or an empty string."""
    tokens = runner.task.tokens[runner.prompts.reference_row]
    index = runner.graph.indices("node", heads), query, key
    # A repeated token explains the attention only if the attention halves in the ablated run.
    needs_repeat = statistics.ablated_attention[index].sum() < statistics.attention[index].sum() / 2
    if key == query:
        return "own token"
    if needs_repeat and tokens[key] == tokens[query]:
        return "duplicate token"
    if key == query - 1:
        return "previous token"
    if needs_repeat and key > 0 and tokens[key - 1] == tokens[query]:
        return "induction"
    return ""


@torch.no_grad()
def _classify_write(
    runner: PatchRunner,
    statistics: ComponentStatistics,
    components: list[str],
    read_position: int | None,
) -> tuple[str, tuple[int, ...]]:
    """Return the write type at the last position, and the reference prompt's written tokens."""
    contributions = statistics.contributions
    if contributions is None:
        return "", ()
    lens = contributions.compute_logit_lens(components)
    answer_mask = contributions.answer_mask
    read_mask = torch.zeros_like(answer_mask)
    for index, row in enumerate(contributions.rows):
        position_map = runner.prompts.position_maps[row]
        if read_position in position_map:
            read_mask[index, runner.task.tokens[row][position_map[read_position]]] = True

    # The sign is 1 if the components raise logits and −1 if they lower them. The best rank decides.
    ranks = {
        sign: [_compute_median_rank(sign * lens, mask) for mask in (answer_mask, read_mask)]
        for sign in (1, -1)
    }
    sign = min(ranks, key=lambda sign: min(ranks[sign]))
    answer_rank, read_rank = ranks[sign]
    max_rank = max(1, TOP_RANK_FRACTION * lens.shape[1])
    direct_effect = statistics.direct_effects[list(components)].sum()

    written_masks = {}
    # Components that raise the answer, but a wrong answer more, do not write the answer.
    if answer_rank <= max_rank and not sign * direct_effect < 0:
        written_masks["the answer"] = answer_mask
    if read_rank <= max_rank:
        written_masks["that token"] = read_mask
    if not written_masks and runner.task.wrong_tokens and direct_effect > 0:
        sign = -1
        if _compute_median_rank(-lens, contributions.wrong_answer_mask) <= max_rank:
            written_masks["the wrong answers"] = contributions.wrong_answer_mask
    if not written_masks:
        return "", ()

    verb = "raises" if sign > 0 else "lowers"
    write_type = f"{verb} {' and '.join(written_masks)}"
    reads_answer = (read_mask & answer_mask).any(dim=-1).float().mean() > 0.5
    if reads_answer and "the answer" in written_masks:
        write_type = COPIES_ANSWER if sign > 0 else SUPPRESSES_COPY

    index = contributions.rows.index(runner.prompts.reference_row)
    scores = sign * lens[index]
    tokens = [
        int(scores.masked_fill(~mask[index], -torch.inf).argmax())
        for mask in written_masks.values()
    ]
    top_tokens = scores.topk(min(OUTLIER_TOKEN_COUNT, len(scores))).indices.tolist()
    threshold = scores.mean() + MIN_OUTLIER_Z_SCORE * scores.std()
    is_written = torch.stack([mask[index] for mask in written_masks.values()]).any(dim=0)
    tokens += [token for token in top_tokens if is_written[token] and scores[token] > threshold]
    return write_type, tuple(tokens)


def _compute_median_rank(
    scores: Float[Tensor, "prompt vocab"], mask: Bool[Tensor, "prompt vocab"]
) -> float:
    """Return the median over prompts of the best rank, from 1, among the tokens in `mask`."""
    best_scores = scores.masked_fill(~mask, -torch.inf).amax(dim=-1, keepdim=True)
    higher_counts = (scores >= best_scores).sum(dim=-1) - 1
    # The best of n random tokens ranks n times higher than one, so the rank is multiplied by n.
    ranks = 1 + higher_counts * mask.sum(dim=-1)
    ranks = ranks[mask.any(dim=-1) & scores.any(dim=-1)]
    return ranks.median().item() if len(ranks) else torch.inf


def build_link_patch(graph: Graph, source: Group, target: Group, port: str) -> Patch:
    """Return the patch that ablates a link, and records the target's attention.

    Args:
        graph: The model's graph.
        source: The group whose output is ablated.
        target: The group whose input receives the ablation values.
        port: "q", "k" or "v"; or "" for the input of MLPs.
    """
    inputs = [
        name
        for name in graph.targets
        if name.endswith(f"<{port}>") == bool(port)
        and set(graph.get_target_nodes(*parse_target(name))) & set(target.components)
    ]
    link_target = LinkTarget(target.components, target.position, inputs)
    return Patch(source.components, source.position, link_target)


def list_candidate_links(groups: list[Group]) -> list[tuple[Group, Group, str]]:
    """Return each (source, target, port) that the groups' positions allow."""
    links = []
    for source, target in permutations(groups, 2):
        if source.position == target.position:
            links.append((source, target, "" if target.is_mlp_group else "q"))
        if source.position <= target.position and not target.is_mlp_group:
            links += [(source, target, "k"), (source, target, "v")]
    return links


def iter_link_search(
    runner: PatchRunner, statistics: ComponentStatistics, groups: list[Group]
) -> ProgressGenerator[list[Link]]:
    """Patch the most important links, and return those with a large effect, strongest first.

    Args:
        runner: The circuit and its aligned prompts.
        statistics: The circuit's measurements.
        groups: The result of `iter_group_search`.
    """
    graph = runner.graph
    if statistics.edge_importance is None:
        return []
    patches = {}
    importance = {}
    for candidate in list_candidate_links(groups):
        patch = build_link_patch(graph, *candidate)
        assert patch.target is not None
        edges = graph.find_edges(patch.components, patch.target.inputs)
        importance[candidate] = statistics.edge_importance[edges, patch.position].sum().item()
        if importance[candidate] >= MIN_IMPORTANCE:
            patches[candidate] = patch
    ranked = sorted(patches, key=lambda candidate: -importance[candidate])
    # Each group's most important outgoing link is tested even if its overall rank is low.
    best_by_source = {candidate[0]: candidate for candidate in reversed(ranked)}
    candidates = list(dict.fromkeys([*best_by_source.values(), *ranked[:MAX_TESTED_LINKS]]))
    results = yield from runner.iter_patch_results(
        [patches[candidate] for candidate in candidates], runner.prompts.analysis_rows
    )

    links: list[Link] = []
    tested = sorted(zip(candidates, results, strict=True), key=lambda pair: -abs(pair[1].effect))
    for (source, target, port), result in tested:
        is_strongest = all(link.source != source for link in links)
        min_effect = MIN_STRONGEST_LINK_EFFECT if is_strongest else MIN_LINK_EFFECT
        if abs(result.effect) >= min_effect:
            attention = None
            if port in ("q", "k"):
                heads = graph.indices("node", target.components)
                unpatched = statistics.attention[heads, target.position].mean(dim=0)
                attention = torch.stack([unpatched, torch.stack(result.attention).mean(dim=0)])
                attention[:, target.position + 1 :] = 0  # As in `statistics.attention`.
            links.append(Link(source, target, port, result.effect, attention))
    return links


def iter_groups_only_evaluation(
    runner: PatchRunner, groups: list[Group]
) -> ProgressGenerator[Evaluation]:
    """Evaluate the circuit with all ablated but layer 0 and each group at its position."""
    sources = runner.graph.sources

    def build_gates(batch: Batch) -> GateValues:
        gates = build_token_gates(runner.circuit, batch.tokens.shape)
        assert gates.token_gates is not None
        gates.token_gates[sources.index("m0") + 1 :] = 0
        prompts = runner.prompts.pad_to(batch.tokens.shape[1])
        for group in groups:
            source_indices = [sources.index(component) for component in group.components]
            for index, row in enumerate(batch.rows):
                position_map = prompts.position_maps[row]
                if group.position in position_map:
                    gates.token_gates[source_indices, index, position_map[group.position]] = 1
        return gates

    evaluator = runner.aligned_evaluator
    (measurements,) = yield from iter_measurements(evaluator, [build_gates])
    # The aligned prompts may be too few to decide whether faithfulness is defined.
    invalid_reason = runner.task_evaluator.get_baselines().invalid_reason
    baselines = evaluator.get_baselines()._replace(invalid_reason=invalid_reason)
    return Evaluation.from_measurements(
        evaluator.subset, measurements, baselines, evaluator.ablation.name
    )
