"""A figure with pixel coordinates and text measurement, for diagrams with a custom layout."""

from functools import lru_cache, partial
from typing import Any

from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from ibc_lite.views.style import DPI, TEXT_COLOUR, NotebookFigure

Point = tuple[float, float]

SMALL_FONT_SIZE = 11.5
LARGE_FONT_SIZE = 13
LINE_HEIGHT = 14  # In pixels, for small text.


def get_font(size: float, bold: bool = False) -> FontProperties:
    """Return the current fonts, which `use_package_style` sets, at `size` pixels."""
    return FontProperties(weight="bold" if bold else "normal", size=size * 72 / DPI)


def measure_text_width(text: str, size: float = SMALL_FONT_SIZE, bold: bool = False) -> float:
    """Return the width in pixels of one line of `text`, at this font `size` and `bold` weight."""
    return _measure_in_font(text, size, bold, tuple(rcParams["font.family"]))


@lru_cache(maxsize=4096)
def _measure_in_font(text: str, size: float, bold: bool, families: tuple[str, ...]) -> float:
    """Measure `text`. `families` is part of the cache key, because `get_font` depends on it."""
    font = get_font(size, bold)
    points, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    return float(points) * DPI / 72


def wrap_text(text: str, max_width: float, bold: bool = False) -> list[str]:
    """Wrap `text`, regular or `bold`, to `max_width` pixels. Long words break at any character."""
    measure = partial(measure_text_width, bold=bold)
    lines: list[str] = []
    line_width = 0.0
    for word in text.split():
        # Measuring is slow, so a line's width is the sum of its words' cached widths.
        if lines and line_width + measure(f" {word}") <= max_width:
            lines[-1] += f" {word}"
            line_width += measure(f" {word}")
            continue
        lines.append("")
        for piece in [word] if measure(word) <= max_width else word:
            if measure(lines[-1] + piece) > max_width:
                lines.append("")
            lines[-1] += piece
        line_width = measure(lines[-1])
    return lines


class Canvas:
    """A drawing surface. Later shapes cover earlier ones, and text covers all shapes.

    Each method passes its `style` keywords to the matplotlib artist.
    """

    def __init__(self, width: float, height: float) -> None:
        self.figure = NotebookFigure(width / DPI, height / DPI, auto_layout=False)
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
        self.axes.set_axis_off()

    def text(
        self,
        x: float,
        y: float,
        text: str,
        size: float = SMALL_FONT_SIZE,
        bold: bool = False,
        **style: Any,
    ) -> Artist:
        """Draw one line of `text` centred at (`x`, `y`), at this font `size` and `bold` weight."""
        style = {"color": TEXT_COLOUR, "ha": "center"} | style
        baseline = y - 0.35 * size
        return self.axes.text(
            x, baseline, text, font=get_font(size, bold), parse_math=False, usetex=False, **style
        )

    def paragraph(self, x: float, y: float, lines: list[str], **style: Any) -> None:
        """Draw `lines` left-aligned at `x`, and vertically centred at `y`."""
        top = y + LINE_HEIGHT * (len(lines) - 1) / 2
        for index, line in enumerate(lines):
            self.text(x, top - index * LINE_HEIGHT, line, ha="left", **style)

    def box(self, x: float, y: float, width: float, height: float, **style: Any) -> Artist:
        """Draw a rounded box of `width` by `height`, centred at (`x`, `y`)."""
        corner = x - width / 2, y - height / 2
        style = {"ec": "none", "lw": 0.7, **style}
        box = FancyBboxPatch(corner, width, height, "round,pad=0,rounding_size=4", **style)
        return self.axes.add_artist(box)

    def line(
        self, points: list[Point], colour: str, arrow: bool = True, **style: Any
    ) -> FancyArrowPatch:
        """Draw a polyline through `points` in `colour`, with an arrowhead if `arrow` is set."""
        arrow_style = "-|>,head_length=4.5,head_width=2.2" if arrow else "-"
        style = {"color": colour, "lw": 1.2, **style}
        line = FancyArrowPatch(path=Path(points), arrowstyle=arrow_style, **style)
        self.axes.add_artist(line)
        return line
