"""The horizontal layout of an explanation's figure, in pixels from the left edge.

Each box has its own row, and each token its own column. The arrows from a box share a trunk: a
vertical line beside the box's column, from which each arrow branches off in its target's row.
From left to right, each column and trunk takes the smallest x that is free in all of its rows.
Lines can therefore cross, but never overlap each other, a box or a label.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ibc_lite.views.canvas import LARGE_FONT_SIZE, LINE_HEIGHT, measure_text_width
from ibc_lite.views.labels import Line, measure_line_width

MARGIN = 10
PADDING = 5
SPACING = 8
LABELLED_ARROW_WIDTH = 52  # The space beside a box for an arrow with its effect.
READ_ARROW_WIDTH = 20  # The space beside a box for the arrow from its read position.
SLOT_HEIGHT = 16  # The distance between adjacent arrows on one side of a box.
MAX_UNUSED_TOKENS = 30  # Further tokens that no group acts at or reads are elided.

# The lines that meet one side of a box, from bottom to top. On the left, None is the arrow from the
# read position. On the right, None is the line to the box's trunk.
type Slots = list[Arrow | None]


@dataclass(eq=False)
class Box:
    """One group in the figure. The fields from `lines` on are set during layout."""

    name: str
    paragraphs: list[Line]  # The box's text. Each paragraph starts a new line.
    components: tuple[str, ...]
    position: int
    read_position: int | None
    effect: float
    description: str
    is_minor: bool = False  # MLPs that write no answer have no outline, and thin arrows.
    lines: list[Line] = field(default_factory=list)
    x: float = 0
    y: float = 0
    trunk_x: float = 0
    left_slots: Slots = field(default_factory=list)
    right_slots: Slots = field(default_factory=list)

    @property
    def width(self) -> float:
        """The width of the longest line, with padding."""
        return max(map(measure_line_width, self.lines)) + 2 * PADDING

    @property
    def height(self) -> float:
        """The height of the text, or of the slots if that is larger."""
        slot_count = max(len(self.left_slots), len(self.right_slots))
        return max(LINE_HEIGHT * len(self.lines) + 4, SLOT_HEIGHT * slot_count - 2)

    @property
    def outer_height(self) -> float:
        """The height including the label above the topmost arrow."""
        height = self.height
        for slots in (self.left_slots, self.right_slots):
            if slots and slots[-1]:
                height = max(height, SLOT_HEIGHT * (len(slots) - 1) + 2 * LINE_HEIGHT - 3)
        return height

    def get_slot_y(self, slots: Slots, arrow: "Arrow | None") -> float:
        """Return the y at which `arrow` meets the side that has `slots`."""
        return self.y + SLOT_HEIGHT * (slots.index(arrow) - (len(slots) - 1) / 2)


class Arrow(NamedTuple):
    """One link in the figure."""

    source: Box
    target: Box
    port: str  # "q", "k" or "v"; or "" for the input of MLPs.
    effect: float


class Column(NamedTuple):
    """One token in the figure, or an ellipsis for consecutive unused tokens."""

    position: int | None  # None for an ellipsis.
    text: str
    is_used: bool  # Whether it is the last token, or a group acts at it or reads it.
    x: float


def compute_layout(
    token_texts: list[str],
    first_position: int,
    boxes: list[Box],
    arrows: list[Arrow],
    max_width: float,
) -> tuple[list[Column], float]:
    """Set each box's `x`, `trunk_x` and slots. Return the columns, and the x of their right edge.

    Args:
        token_texts: The reference prompt's tokens.
        first_position: Unused tokens before this position are omitted without an ellipsis.
        boxes: One wrapped box for each row, from bottom to top.
        arrows: The arrows between the boxes.
        max_width: Unused tokens are shown while they fit this width, nearest to a used one first.
    """
    used = {len(token_texts) - 1}
    for box in boxes:
        _assign_slots(box, arrows)
        used.add(box.position)
        if box.read_position is not None:
            used.add(box.read_position)
    unused = sorted(set(range(first_position, len(token_texts))) - used)
    unused.sort(key=lambda position: min(abs(position - other) for other in used))

    def place_columns(visible: set[int]) -> tuple[list[Column], float]:
        return _place_columns(token_texts, first_position, used, visible, boxes, arrows)

    # An ellipsis for a single token would save no space.
    visible = {position for position in unused if {position - 1, position + 1} <= used}
    max_width = max(max_width, place_columns(visible)[1] + SPACING)
    if len(unused) <= MAX_UNUSED_TOKENS and place_columns(set(unused))[1] <= max_width:
        visible = set(unused)
    for position in unused[:MAX_UNUSED_TOKENS]:
        has_visible_neighbour = {position - 1, position + 1} & (used | visible)
        if has_visible_neighbour and place_columns(visible | {position})[1] <= max_width:
            visible.add(position)
    columns, right_edge = place_columns(visible)

    # The arrow from the nearest trunk takes the lowest slot, so that branches do not cross.
    for box in boxes:
        for slots in (box.left_slots, box.right_slots):
            slots.sort(key=lambda arrow: abs(arrow.source.trunk_x - box.x) if arrow else math.inf)
    return columns, right_edge


def needs_read_arrow(box: Box, arrows: list[Arrow]) -> bool:
    """Return whether `box` reads another position, from which none of `arrows` leads to it."""
    source_positions = [arrow.source.position for arrow in arrows if arrow.target is box]
    return box.read_position not in (None, box.position, *source_positions)


def _assign_slots(box: Box, arrows: list[Arrow]) -> None:
    incoming = [arrow for arrow in arrows if arrow.target is box]
    box.left_slots = [arrow for arrow in incoming if arrow.source.position < box.position]
    box.right_slots = [arrow for arrow in incoming if arrow.source.position == box.position]
    if needs_read_arrow(box, arrows):
        box.left_slots.append(None)
    if any(arrow.source is box for arrow in arrows):
        box.right_slots.append(None)


def count_stream_rows(position: int, boxes: list[Box], token_count: int) -> int:
    """Return the number of rows, from the bottom, that a token's vertical line passes through.

    Args:
        position: The token's position.
        boxes: One box for each row, from bottom to top.
        token_count: The prompt's length. The last token's line passes through all rows.
    """
    if position == token_count - 1:
        return len(boxes)
    row_counts = [
        row_count
        for row_count, box in enumerate(boxes, start=1)
        if box.position == position or (box.read_position == position and None in box.left_slots)
    ]
    return max(row_counts, default=0)


def _place_columns(
    token_texts: list[str],
    first_position: int,
    used: set[int],
    visible: set[int],
    boxes: list[Box],
    arrows: list[Arrow],
) -> tuple[list[Column], float]:
    """Place the `used` positions, and the unused positions in `visible`, from left to right."""
    row_edges = [float(MARGIN)] * len(boxes)  # The right edge of what each row contains so far.
    text_edge = float(MARGIN)  # The same for the row of tokens.
    next_position = first_position
    columns = []
    for position in sorted(used | visible):
        if position > next_position:
            ellipsis_width = measure_text_width("…")
            columns.append(Column(None, "…", is_used=False, x=text_edge + ellipsis_width / 2))
            text_edge += ellipsis_width + PADDING
        next_position = position + 1

        text = token_texts[position]
        half_width = measure_text_width(text) / 2
        if position in used:
            half_width = measure_text_width(text, LARGE_FONT_SIZE, bold=True) / 2 + PADDING
        x = text_edge + half_width
        stream_boxes = boxes[: count_stream_rows(position, boxes, len(token_texts))]
        for row, box in enumerate(stream_boxes):
            x = max(x, row_edges[row] + _get_left_clearance(box, position))

        for row, box in enumerate(stream_boxes):
            row_edges[row] = x
            if box.position == position:
                box.x = x
                label_width = LABELLED_ARROW_WIDTH - SPACING if any(box.right_slots) else 0
                row_edges[row] += box.width / 2 + label_width
        _place_trunks([box for box in boxes if box.position == position], boxes, arrows, row_edges)
        columns.append(Column(position, text, position in used, x))
        text_edge = x + half_width + PADDING
    return columns, max([text_edge, *row_edges]) + SPACING


def _get_left_clearance(box: Box, position: int) -> float:
    """Return the free width that the column of `position` needs on its left, in the box's row."""
    if box.position != position:
        return SPACING
    if any(box.left_slots):
        return box.width / 2 + LABELLED_ARROW_WIDTH
    return box.width / 2 + (READ_ARROW_WIDTH if box.left_slots else SPACING)


def _place_trunks(
    sources: list[Box], boxes: list[Box], arrows: list[Arrow], row_edges: list[float]
) -> None:
    """Place the trunks of one column's boxes on its right, shortest first. Update `row_edges`."""
    spans = {}
    for box in sources:
        if rows := [boxes.index(arrow.target) for arrow in arrows if arrow.source is box]:
            rows.append(boxes.index(box))
            spans[box] = range(min(rows), max(rows) + 1)
    for box in sorted(spans, key=lambda box: len(spans[box])):
        source_row = boxes.index(box)
        other_edges = [row_edges[row] for row in spans[box] if row != source_row]
        box.trunk_x = max(box.x, *other_edges) + SPACING
        # A trunk starts from the top of its box if it only goes up and the space above is free.
        # Otherwise it must clear the box's own row too.
        if source_row > spans[box].start or box.trunk_x > box.x + box.width / 2 - PADDING:
            box.trunk_x = max(box.trunk_x, row_edges[source_row] + SPACING)
        for row in spans[box]:
            row_edges[row] = max(row_edges[row], box.trunk_x)
