"""The content of an explanation's figure, as plain data. `explanation_figure` draws it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ibc_lite.explanation import Explanation
from ibc_lite.explanation.descriptions import (
    abbreviate_component,
    describe_variable,
    format_interval,
    format_signed,
    format_token,
)
from ibc_lite.explanation.grouping import Group
from ibc_lite.graph import get_layer
from ibc_lite.model.tokenizer import get_tokenizer
from ibc_lite.tasks.tokenization import get_top_tokens
from ibc_lite.views.explanation_layout import Arrow, Box, needs_read_arrow
from ibc_lite.views.labels import Label, Line
from ibc_lite.views.style import NEGATIVE_FILL, PORT_COLOURS, POSITIVE_FILL, VARIABLE_MARKS

MUTED_COLOUR = "#5f5f5f"
STREAM_COLOUR = "#c8c8c8"
MAX_BOX_COMPONENTS = 8  # A box counts further components, without their names.
MAX_UNGROUPED_HEADS = 10  # The same for the list of heads in no group.
MAX_PROMPT_CHARACTERS = 120  # The caption does not quote a longer prompt.
ABLATION_DESCRIPTIONS = {
    "corrupted": "its activation on the corrupted prompt",
    "shuffled": "its activation on a shuffled prompt",
    "mean": "its mean",
    "gaussian": "Gaussian noise",
    "zero": "zeros",
}
PORT_LABELS = {
    "q": "query (what to seek)",
    "k": "key (what to match)",
    "v": "value (what to move)",
    "": "MLP input",
}


@dataclass
class FigureSpec:
    """Everything that the figure shows."""

    token_texts: list[str]
    first_position: int  # 1 if the prompt starts with a BOS token, and otherwise 0.
    boxes: list[Box]  # In layer order.
    arrows: list[Arrow]
    warnings: list[str]
    footer: list[Line]  # The paragraphs below the tokens: the summary, legend and key.
    predictions: dict[str, str] = field(default_factory=dict)  # Top tokens, by label.
    caption: str = ""


def build_figure_spec(explanation: Explanation, *, show_results: bool) -> FigureSpec:
    """Collect the figure's content. `show_results` adds predictions, roles and the caption."""
    model = explanation.task.model
    prompt = explanation.reference_prompt
    boxes = {
        group: _build_box(explanation, group, show_role=show_results)
        for group in explanation.group_names
    }
    arrows = [
        Arrow(boxes[link.source], boxes[link.target], link.port, link.effect)
        for link in explanation.group_links
    ]
    has_read_arrow = any(needs_read_arrow(box, arrows) for box in boxes.values())
    has_bos = len(prompt.tokens) > 1 and prompt.tokens[0] == get_tokenizer(model).bos_token_id
    spec = FigureSpec(
        token_texts=prompt.token_texts,
        first_position=int(has_bos),
        boxes=list(boxes.values()),
        arrows=arrows,
        warnings=explanation.warnings,
        footer=_build_footer(explanation, has_read_arrow=has_read_arrow),
    )
    if show_results:
        for predictor, logits in explanation.statistics.logits.items():
            spec.predictions[f"The {predictor} predicts"] = ",  ".join(
                f"“{format_token(token)}” {probability:.0%}"
                for token, probability in get_top_tokens(model, logits)
            )
        spec.caption = _build_caption(explanation)
    return spec


def _mark_variable(explanation: Explanation, variable: str, text: str) -> Label:
    """Return `text` with the symbol and colours of `variable`."""
    index = list(explanation.variable_effects).index(variable)
    symbol, fill, colour = VARIABLE_MARKS[index % len(VARIABLE_MARKS)]
    return Label(f"{symbol} {text}", colour, fill=fill)


def _build_box(explanation: Explanation, group: Group, *, show_role: bool) -> Box:
    name = explanation.group_names[group]
    description = explanation.sentences[name]
    role = explanation.published_roles[name]
    if show_role and role:
        description += f" Published: {role}."

    title = name
    components = _list_components(group.components, MAX_BOX_COMPONENTS)
    if not group.is_mlp_group:
        components.insert(0, Label("heads" if len(components) > 1 else "head", MUTED_COLOUR))
    is_minor = group.is_mlp_group and not group.write_type
    if group.is_mlp_group and name.startswith("MLPs at "):  # The column shows the position.
        first, last = map(get_layer, (group.components[0], group.components[-1]))
        title = "MLPs"
        if last - first == len(group.components) - 1:  # The title can list consecutive layers.
            title = f"MLP {first}" if first == last else f"MLPs {first}–{last}"
            components = []
    if not group.is_mlp_group and title[-1:].isdigit():
        title += ":"  # Otherwise "like 9.9 +0.51" reads as a sum.
    heading = [
        Label(f"{title} {format_signed(group.effect)}", bold=not is_minor),
        Label(format_interval(group.effect_interval), MUTED_COLOUR),
    ]

    carried = [Label("carries", MUTED_COLOUR)] if group.carries else []
    for variable in group.carries:
        text = f"{variable} {format_signed(group.variable_effects[variable])}"
        carried.append(_mark_variable(explanation, variable, text))
    return Box(
        name=name,
        paragraphs=[heading, components, carried],
        components=group.components,
        position=group.position,
        read_position=group.read_position,
        effect=group.effect,
        description=description,
        is_minor=is_minor,
    )


def _list_components(components: Sequence[str], max_count: int) -> Line:
    """Return a label for each of the first `max_count` components, and one that counts the rest."""
    labels = [Label(abbreviate_component(name), component=name) for name in components]
    if len(labels) > max_count + 1:  # Counting a single component would save no space.
        labels[max_count:] = [Label(f"and {len(labels) - max_count} more", MUTED_COLOUR)]
    return labels


def _build_footer(explanation: Explanation, *, has_read_arrow: bool) -> list[Line]:
    """Return the summary, the heads in no group, the legend, and the key to the numbers."""
    footer = [[Label(explanation.summary, bold=True)]]
    grouped = {component for group in explanation.group_names for component in group.components}
    ungrouped_heads = [
        component
        for component in explanation.table["component"].unique()
        if component in explanation.circuit.graph.heads and component not in grouped
    ]
    if ungrouped_heads:
        title = Label("Heads of the circuit that are in no group, as layer.head:", MUTED_COLOUR)
        footer.append([title, *_list_components(ungrouped_heads, MAX_UNGROUPED_HEADS)])

    legend = [Label("helps", fill=POSITIVE_FILL), Label("hinders", fill=NEGATIVE_FILL)]
    if has_read_arrow:
        legend.append(Label("token that the heads read", arrow=STREAM_COLOUR))
    for port, text in PORT_LABELS.items():
        if any(link.port == port for link in explanation.group_links):
            legend.append(Label(text, arrow=PORT_COLOURS[port]))
    footer.append(legend)

    key = (
        "Head 9.6 is layer 9, head 6. A signed number is the faithfulness lost when that group or "
        f"link alone is ablated. {explanation.footnote}"
    )
    footer.append([Label(key, MUTED_COLOUR)])
    carried = {name for group in explanation.group_names for name in group.carries}
    if carried:
        marks = [
            _mark_variable(explanation, name, describe_variable(explanation.task, name))
            for name in sorted(carried)
        ]
        key = "Effect, in the full model, of changing that variable in the group."
        footer.append([*marks, Label(key, MUTED_COLOUR)])
    return footer


def _build_caption(explanation: Explanation) -> str:
    """Describe the ablation, the prompt, its answers, and its corrupted prompt."""
    task = explanation.task
    row = explanation.row
    ablation = explanation.evaluation.ablation
    caption = (
        "Read upwards: each box is a group, on the residual stream of the token where it acts. "
        f"The circuit has {explanation.circuit}. An ablated component is patched with "
        f"{ABLATION_DESCRIPTIONS.get(ablation, ablation)}."
    )
    prompts = {"prompt": task.prompts[row]}
    if ablation == "corrupted" and task.corrupted:
        prompts["corrupted prompt"] = task.corrupted[row]
    for kind, prompt in prompts.items():
        if len(prompt) <= MAX_PROMPT_CHARACTERS and prompt.isprintable():
            caption += f" The {kind} is “{prompt.strip()}”."
    if task.answers:
        contrast = f", not {_format_answers(task.wrong_answers[row])}" if task.wrong_answers else ""
        caption += f" Answer: {_format_answers(task.answers[row])}{contrast}."
    return caption


def _format_answers(answers: list[str]) -> str:
    first = f"“{format_token(answers[0])}”"
    last = f"“{format_token(answers[-1])}”"
    if len(answers) == 1:
        return first
    return f"{first} or {last}" if len(answers) == 2 else f"{first} … {last}"
