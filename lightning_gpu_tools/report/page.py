"""``report.html``: one file, with no script and nothing to fetch. All text passes through `_tag`, which escapes it."""

import html
import json
import time
from collections.abc import Sequence
from importlib import resources

from lightning_gpu_tools.diagnosis import triage
from lightning_gpu_tools.diagnosis.run_facts import Run
from lightning_gpu_tools.diagnosis.triage import Issue
from lightning_gpu_tools.figures import format_duration, rounded
from lightning_gpu_tools.finding import Finding
from lightning_gpu_tools.record import schema
from lightning_gpu_tools.report import wording
from lightning_gpu_tools.report.charts import Chart, charts_of

_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_MOST_DETAILED = 20
_LATEST_DATE_SEC = 2**33


class _Markup(str):
    """Needs no escaping."""


def _tag(name: str, *content: str, **attributes: str) -> _Markup:
    opening = name + "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    inside = "".join(each if isinstance(each, _Markup) else html.escape(each) for each in content)
    return _Markup(f"<{opening}>{inside}</{name}>\n")


def as_html(run: Run, earlier: Sequence[Run] = ()) -> str:
    """``earlier`` are the fits that it goes on from, oldest first."""
    style = _Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = _tag("head", _Markup(_HEAD), _tag("title", f"{run.name}: GPUDoctor"), _tag("style", style))
    figures = map(_figure, charts_of(run, earlier))
    main = _tag("main", _verdict(run), *figures, *_buckets(run), *_gpus(run), *_fits(run, earlier), _settings(run))
    return "<!DOCTYPE html>\n" + _tag("html", head, _tag("body", main), lang="en")


def _figure(chart: Chart) -> _Markup:
    keys = [_tag("li", _tag("i", style=f"background: {colour}"), name) for name, colour in chart.drawing.legend.items()]
    title = _tag("h2", chart.title), _tag("figcaption", chart.caption)
    return _tag("figure", *title, _Markup(chart.drawing.svg), _tag("ul", *keys), id=chart.name)


def _verdict(run: Run) -> _Markup:
    issues = triage.issues_of(run)
    severities = {each.severity for each in triage.in_order(issues)}
    worst = next((each for each in ("error", "warning") if each in severities), "clear")
    vitals = _tag(
        "dl", *(cell for label, text in wording.vitals(run) for cell in (_tag("dt", label), _tag("dd", text)))
    )
    title = _tag("p", f"GPUDoctor, {_date(run.started_at_sec)}", class_="origin"), _tag("h1", wording.headline(run))
    outcome = _tag("p", wording.outcome(run, issues), class_=f"outcome {worst}")
    return _tag("section", *title, vitals, outcome, *map(_issue, issues), id="verdict")


def _issue(issue: Issue) -> _Markup:
    finding = issue.finding
    title = _tag("h3", _tag("code", finding.code), wording.stake(issue))
    related = [
        _tag("div", _tag("h4", _tag("code", each.code)), *_words(each))
        for each in issue.related[:_MOST_DETAILED]
        if each.severity != "info" or finding.severity == "info"
    ]
    others = [_tag("details", _tag("summary", wording.related(issue) or ""), *related)] if related else []
    evidence = [[name, json.dumps(value, ensure_ascii=False)] for name, value in schema.plain(finding.evidence).items()]
    figures = _tag("details", _tag("summary", "Evidence"), _table(["", ""], evidence))
    return _tag("article", title, *_words(finding), *others, figures, class_=finding.severity)


def _words(finding: Finding) -> list[_Markup]:
    prose, _, stack = finding.message.partition("\n")
    advice = [_tag("p", _tag("strong", "Do:"), finding.advice)] if finding.advice else []
    return [_tag("p", prose), *[_tag("pre", stack)] * bool(stack), *advice]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> _Markup:
    top = [_tag("tr", *(_tag("th", each) for each in header))] if any(header) else []
    return _tag("table", *top, *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows))


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> _Markup:
    return _tag("section", _tag("h2", title), _table(header, rows), id=title.lower().replace(" ", "-"))


def _buckets(run: Run) -> list[_Markup]:
    rows = [
        [each.name, f"{each.batches:,}"]
        + [
            "-" if figure is None else rounded(figure)
            for figure in (each.batch_size, each.step_time_ms, each.samples_per_sec)
        ]
        for each in run.buckets
    ]
    return (
        [_section("Buckets", ["bucket", "batches timed", "batch size", "ms a step", "samples/s"], rows)] if rows else []
    )


def _gpus(run: Run) -> list[_Markup]:
    rows = [[f"GPU {each.label}", wording.gpu(each)] for each in run.gpus]
    return [_section("Each GPU", [], rows)] if len(rows) > wording.MOST_GPU_LINES else []


def _fits(run: Run, earlier: Sequence[Run]) -> list[_Markup]:
    rows = []
    for each in earlier:
        steps, codes = (
            f"{each.first_step:,} to {each.last_step:,}",
            [one.finding.code for one in triage.issues_of(each)],
        )
        rows.append(
            [_date(each.started_at_sec), steps, format_duration(each.elapsed_sec), each.status, ", ".join(codes)]
        )
    if (oldest := (earlier[0] if earlier else run).resumes) is not None:
        rows.insert(0, [f"{oldest} is not shown", "", "", "", ""])
    return [_section("Earlier fits", ["started", "steps", "time", "end", "findings"], rows)] if rows else []


def _settings(run: Run) -> _Markup:
    return _section("Settings", [], [[name, str(value)] for name, value in run.settings.items()])


def _date(at_sec: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(at_sec, _LATEST_DATE_SEC)))
