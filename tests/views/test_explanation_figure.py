"""The figures of explanations and cards: no overlaps, legible fonts, and escaped user text."""

import json
import random
from dataclasses import replace
from itertools import combinations, pairwise, permutations
from xml.etree import ElementTree

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.patches import FancyArrowPatch
from matplotlib.path import Path

import ibc_lite as ibc
from ibc_lite.course.planted import PLANTED_EDGES, PLANTED_HEADS
from ibc_lite.views.explanation_figure import ExplanationRenderer
from ibc_lite.views.explanation_layout import Arrow, Box
from ibc_lite.views.explanation_spec import FigureSpec
from ibc_lite.views.labels import Label
from ibc_lite.views.style import VARIABLE_MARKS, render_svg
from tests.support import tiny_models
from tests.support.explanations import (
    build_full_circuit,
    explain_components,
    explain_ioi,
    list_figure_texts,
    replace_group_fields,
)

MARKUP_TEXT = "<script>$x^$</b>&"


@pytest.fixture(scope="module")
def planted_explanation(planted):
    return explain_components(*planted, PLANTED_EDGES)


@pytest.fixture(scope="module")
def long_prompt_explanation(shared_tiny_model):
    task = tiny_models.build_solved_task(shared_tiny_model, [60])
    return ibc.explain(shared_tiny_model, task, build_full_circuit(shared_tiny_model, "edge"))


def get_text(figure):
    return " ".join(text.get_text() for text in figure.axes[0].texts)


def assert_legible(figure, min_font_pixels=11):
    renderer = FigureCanvasAgg(figure).get_renderer()
    (axes,) = figure.axes
    labels = [(text.get_text(), text.get_window_extent(renderer).padded(-1)) for text in axes.texts]
    for (text, bbox), (other_text, other_bbox) in combinations(labels, 2):
        assert not bbox.overlaps(other_bbox), (text, other_text)

    paths = [patch._path_original for patch in axes.patches if isinstance(patch, FancyArrowPatch)]
    for text, bbox in labels:
        assert figure.bbox.contains(*bbox.min), text
        assert figure.bbox.contains(*bbox.max), text
        assert not any(intersects_bbox(path, bbox, axes) for path in paths), text
    segments = [sorted(map(tuple, points)) for path in paths for points in pairwise(path.vertices)]
    for first, second in combinations(segments, 2):
        assert not has_collinear_overlap(first, second), (first, second)
    assert min(text.get_size() for text in axes.texts) * figure.dpi / 72 >= min_font_pixels


def has_collinear_overlap(first, second):
    for axis, normal_axis in ((0, 1), (1, 0)):
        offsets = [point[normal_axis] for point in first + second]
        overlap = min(first[1][axis], second[1][axis]) - max(first[0][axis], second[0][axis])
        if max(offsets) - min(offsets) < 3 and overlap > 1:
            return True
    return False


def intersects_bbox(path, bbox, axes):
    polylines = axes.transData.transform_path(path).to_polygons(closed_only=False)
    return any(Path(polyline).intersects_bbox(bbox, filled=False) for polyline in polylines)


@pytest.mark.parametrize("results", [True, False])
@pytest.mark.parametrize("fixture_name", ["planted_explanation", "long_prompt_explanation"])
def test_figure_is_legible(request, fixture_name, results):
    assert_legible(request.getfixturevalue(fixture_name).plot(results=results))


@pytest.mark.parametrize("results", [True, False])
def test_ioi_figure_is_legible(gpt2, results):
    assert_legible(explain_ioi(gpt2).plot(results=results))


@pytest.mark.parametrize("results", [True, False])
def test_figure_with_few_groups_fits_small_viewport(planted_explanation, results):
    figure = planted_explanation.plot(results=results)
    assert figure.bbox.width == 900
    assert figure.bbox.height <= 450


@pytest.mark.parametrize("seed", range(12))
def test_random_layout_is_legible(seed):
    rng = random.Random(seed)
    vocabulary = ["a", "the", ",", "Elizabeth", "extraordinary"]
    token_texts = rng.choices(vocabulary, k=rng.choice([6, 15, 80]))
    used_positions = rng.sample(range(len(token_texts)), 5) + [len(token_texts) - 1]
    description = "At one word, reads another. " * 3
    boxes = []
    for index in range(rng.randint(1, 12)):
        read_position, position = sorted(rng.choices(used_positions, k=2))
        heads = tuple(f"a{index + 6}.h{head}" for head in range(rng.randint(1, 12)))
        name = rng.choice(["MLPs 1–4", "duplicate token", "“Elizabeth” movers at the last “the”"])
        is_minor = name.startswith("MLP")
        if is_minor:
            read_position = None
        effect = rng.gauss()
        paragraphs = [
            [Label(name, bold=True), Label("(0.10 to 0.90)")],
            [Label(head) for head in heads],
            [Label("● the order of the names +0.50", fill="yellow")] * rng.randint(0, 2),
        ]
        boxes.append(
            Box(name, paragraphs, heads, position, read_position, effect, description, is_minor)
        )
    arrows = [
        Arrow(source, target, port, rng.gauss())
        for source, target in permutations(boxes, 2)
        if source.position <= target.position
        for port in "qkv"
    ]
    spec = FigureSpec(
        token_texts=token_texts,
        first_position=0,
        boxes=boxes,
        arrows=rng.sample(arrows, min(len(arrows), 16)),
        warnings=["A warning."],
        footer=[[Label("A summary.")], [Label("A legend entry", arrow="grey")] * 12],
        predictions={"The model predicts": "“Elizabeth” 60%, " * 3, "The circuit predicts": "no"},
        caption="A caption. " * 30,
    )
    for width, show_descriptions in [(900, True), (550, False)]:
        renderer = ExplanationRenderer(spec, width, show_descriptions=show_descriptions)
        assert_legible(renderer.draw_figure())


@pytest.mark.parametrize("options", [{}, {"results": False}, {"width": 5.5}])
def test_every_form_has_claim_key_intervals_and_ungrouped_heads(planted, options):
    explanation = explain_components(*planted, [*PLANTED_HEADS, "a0.h0", "a1.h3"])
    explanation = replace_group_fields(explanation, effect_interval=[(-0.1, 0.9), (0.7, 1.2)])
    text = get_text(explanation.plot(**options))
    assert explanation.summary in text
    assert explanation.footnote in text
    assert "faithfulness lost when that group or link alone is ablated" in text
    assert "(−0.10 to 0.90)" in text
    assert "(0.70 to 1.20)" in text
    assert "in no group, as layer.head: 1.3 0.0" in text


@pytest.mark.parametrize("options", [{}, {"results": False}, {"width": 5.5}])
def test_each_carried_variable_has_one_mark_in_boxes_and_key(planted_explanation, options):
    explanation = replace_group_fields(
        planted_explanation,
        variable_effects=[{"a": 0.5, "idle": 0, "b": 0}, {"a": 0.2, "idle": 0, "b": 0.4}],
        carries=[("a",), ("b", "a")],
    )
    figure = explanation.plot(**options)
    assert_legible(figure)
    (a_symbol, a_fill, _), _, (b_symbol, b_fill, _) = VARIABLE_MARKS[:3]
    texts = [text.get_text() for text in figure.axes[0].texts]
    for mark in ("a +0.50", "a +0.20", "{a}"):
        assert f"{a_symbol} {mark}" in texts
    for mark in ("b +0.40", "{b}"):
        assert f"{b_symbol} {mark}" in texts
    fills = [patch.get_facecolor() for patch in figure.axes[0].patches]
    assert [fills.count(to_rgba(fill)) for fill in (a_fill, b_fill)] == [3, 2]
    assert "idle" not in get_text(figure)


@pytest.mark.parametrize("width", [5.5, 7])
def test_paper_figure_has_requested_width_and_no_prose(gpt2, width, tmp_path):
    explanation = explain_ioi(gpt2)
    figure = explanation.plot(width=width)
    assert_legible(figure, min_font_pixels=6 * figure.dpi / 72)
    assert "The prompt is" not in get_text(figure)
    assert "copies it to the answer" not in get_text(figure)
    explanation.save(tmp_path / "figure.svg", width=width)
    svg_width = ElementTree.parse(tmp_path / "figure.svg").getroot().get("width")
    assert float(svg_width.removesuffix("pt")) == pytest.approx(72 * width)


def test_width_that_makes_type_unreadable_raises(gpt2):
    with pytest.raises(ValueError, match=r"width must be at least \d.\d inches"):
        explain_ioi(gpt2).plot(width=3)
    with pytest.raises(ValueError, match="width must be a finite number"):
        explain_ioi(gpt2).plot(width="wide")


def test_legend_has_read_arrow_only_if_one_is_drawn(planted_explanation):
    explanation = replace(planted_explanation, group_links=[])
    assert "token that the heads read" in list_figure_texts(explanation)
    own_positions = [group.position for group in explanation.group_names]
    explanation = replace_group_fields(explanation, read_position=own_positions)
    assert "token that the heads read" not in list_figure_texts(explanation)


def test_unused_tokens_of_long_prompt_are_elided(long_prompt_explanation):
    texts = list_figure_texts(long_prompt_explanation)
    assert "…" in texts
    assert sum(text in tiny_models.WORDS for text in texts) < 40
    assert "24 of 61 tokens" in render_svg(long_prompt_explanation.card("a1.h0").plot())


def test_svg_tags_groups_components_and_links(gpt2):
    explanation = explain_ioi(gpt2)
    tagged_names = {"group": [], "part": [], "link": []}
    for element in ElementTree.fromstring(render_svg(explanation.plot())).iter():
        if kind := element.get("data-kind"):
            tagged_names[kind].append(json.loads(element.get("data-names")))
    components = explanation.parts
    assert all(group in tagged_names["group"] for group in components.values())
    assert ["a9.h9"] in tagged_names["part"]
    for source, target, _, _ in explanation.links.itertuples(index=False):
        assert [components[source][0], components[target][0]] in tagged_names["link"]


def test_user_text_is_escaped(gpt2, tmp_path):
    task = ibc.Task.from_template(gpt2, "$ {n}", {"n": ["$$", "</", "<", "&"]})
    explanation = explain_components(gpt2, task, ["a4.h11"])
    explanation = explanation.rename({next(iter(explanation.parts)): MARKUP_TEXT})
    path = tmp_path / "explanation.svg"
    explanation.save(path)
    texts = [element.text or "" for element in ElementTree.parse(path).iter()]
    assert any(MARKUP_TEXT in text for text in texts)
    assert "$" in texts

    card = explanation.card(explanation.parts[MARKUP_TEXT][0])
    assert "<script>" not in card.html()
    assert "&lt;script&gt;" in card.html()
    card_svg = ElementTree.fromstring(render_svg(card.plot()))
    assert any(MARKUP_TEXT in (element.text or "") for element in card_svg.iter())


def test_explanation_and_cards_display_as_png(planted_explanation):
    cards = planted_explanation.card("a0.h1"), planted_explanation.card("m0")
    for result in (planted_explanation, *cards):
        assert result._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")


def test_save_selects_format_by_suffix(planted_explanation, tmp_path):
    for suffix, signature in {"svg": b"<svg", "pdf": b"%PDF", "png": b"\x89PNG"}.items():
        path = tmp_path / f"explanation.{suffix}"
        planted_explanation.save(path)
        assert path.read_bytes().startswith(signature)
    with pytest.raises(ValueError, match="path must end in"):
        planted_explanation.save(tmp_path / "explanation.txt")
