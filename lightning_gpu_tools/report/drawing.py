"""Draws charts with pygal, as SVG that needs no script."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pygal
from pygal.style import Style

from lightning_gpu_tools.tables import printable

Points = Sequence[tuple[float, float]]

# From Paul Tol's schemes, which people with colour blindness can tell apart.
_COLOURS = ("#4477aa", "#ee7733", "#228833", "#aa3377", "#66ccee", "#ccbb44", "#009988", "#ee6677", "#332288")
_LIMIT_COLOURS, _MARK_COLOURS = ("#999999", "#000000"), ("#cc3311", "#882255", "#997700")
_FEW_POINTS, _TICKS = 30, 6
_FONT = "system-ui, sans-serif"
_CSS = "inline:.axis .guides path,.axis .guides .line{stroke:#e4e4e4!important;stroke-dasharray:none!important}"


class Axis(NamedTuple):
    title: str
    most: float = 0.0  # at least


class Drawing(NamedTuple):
    """The page sets the legend, as text that wraps."""

    svg: str
    legend: Mapping[str, str]  # colours, by name


def lines(
    series: Mapping[str, Points],
    x: Axis,
    y: Axis,
    *,
    limits: Mapping[str, float] | None = None,
    marks: Mapping[str, Sequence[float]] | None = None,
    height: int = 220,
) -> Drawing:
    """``limits`` are level lines, and ``marks`` upright ones. Both axes begin at 0."""
    limits, marks = limits or {}, marks or {}
    points = [point for each in series.values() for point in each]
    x_end = max([x.most, *(each for each, _ in points), *(at for each in marks.values() for at in each)]) or 1.0
    x_ticks = [each for each in _ticks(x_end) if each <= x_end]
    y_ticks = _ticks(max([y.most, *(each for _, each in points), *limits.values()]))
    colours = [
        *_cycled(_COLOURS, len(series)),
        *_cycled(_LIMIT_COLOURS, len(limits)),
        *_cycled(_MARK_COLOURS, len(marks)),
    ]
    chart = pygal.XY(**_options(colours, height), xrange=(0, x_end), range=(0, y_ticks[-1]))
    chart.x_title, chart.y_title, chart.x_labels, chart.y_labels = x.title, y.title, x_ticks, y_ticks
    chart.x_value_formatter = chart.value_formatter = _number
    for name, each in series.items():
        chart.add(printable(name), list(each), show_dots=len(each) <= _FEW_POINTS)
    dashed = {"show_dots": False, "stroke_style": {"dasharray": "6, 4"}}
    for name, level in limits.items():
        chart.add(name, [(0, level), (x_end, level)], **dashed)
    for name, places in marks.items():
        strokes = [point for at in places for point in ((at, 0), (at, y_ticks[-1]), (at, None))]
        chart.add(name, strokes, allow_interruptions=True, show_dots=False)
    return Drawing(_svg(chart), dict(zip([*series, *limits, *marks], colours, strict=True)))


def bars(rows: Mapping[str, Mapping[str, float]], title: str, parts: Sequence[str]) -> Drawing:
    """One for each row, made of its parts. A part's colour goes by its place in ``parts``."""
    colours = zip(parts, _cycled(_COLOURS, len(parts)), strict=True)
    used = {part: colour for part, colour in colours if any(row.get(part) for row in rows.values())}
    ticks = _ticks(max(sum(row.values()) for row in rows.values()))
    chart = pygal.HorizontalStackedBar(**_options(list(used.values()), 70 + 28 * len(rows)), range=(0, ticks[-1]))
    chart.x_title, chart.x_labels, chart.y_labels = title, [printable(each) for each in reversed(list(rows))], ticks
    chart.value_formatter = _number
    for part in used:
        chart.add(printable(part), [row.get(part, 0) for row in reversed(list(rows.values()))])
    return Drawing(_svg(chart), used)


def _cycled(colours: Sequence[str], count: int) -> list[str]:
    return [colours[index % len(colours)] for index in range(count)]


def _ticks(most: float) -> list[float]:
    most = most or 1.0
    power = 10.0 ** math.floor(math.log10(most / _TICKS))
    step = next(each * power for each in (1, 2, 5, 10) if each * power * _TICKS >= most * 0.999)
    return [index * step for index in range(math.ceil(most / step - 1e-3) + 1)]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _options(colours: Sequence[str], height: int) -> dict[str, Any]:
    sizes = {f"{each}_font_size": 13 for each in ("label", "major_label", "title")}
    shades = {"foreground": "#333", "foreground_strong": "#333", "foreground_subtle": "#999"}
    style = Style(
        colors=colours,
        background="white",
        plot_background="white",
        font_family=_FONT,
        opacity=1,
        stroke_width=1.8,
        **sizes,
        **shades,
    )
    layout = {"width": 900, "height": height, "margin": 12, "show_legend": False}
    css = ["file://style.css", "file://graph.css", _CSS]
    return {"style": style, "css": css, "js": [], "truncate_label": 28, "dots_size": 3, **layout}


def _svg(chart: Any) -> str:
    chart.disable_xml_declaration = True
    chart.add_xml_filter(_without_scripts)
    return str(chart.render(is_unicode=True))


def _without_scripts(root: Any) -> Any:
    """And without what only those would read."""
    for parent in list(root.iter()):
        for child in list(parent):
            if (
                not isinstance(child.tag, str)
                or child.tag in ("script", "desc")
                or (parent is root and child.tag == "title")
            ):
                parent.remove(child)
    return root
