"""The comparison as an SVG bar chart: a panel for each workload, on a linear scale of its own."""

from collections.abc import Iterator, Sequence
from html import escape
from statistics import median

from bench import report
from bench.compare import Result

MARGIN, PANEL_WIDTH, NAME_WIDTH, BAR_WIDTH = 24, 420, 86, 190
HEAD_HEIGHT, ROW_HEIGHT, PANEL_PADDING = 64, 24, 48
STYLE = """
svg { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif }
.page { fill: #fff } text { fill: #1f2328 } .quiet { fill: #59636e } .peer { fill: #afb8c1 } .ours { fill: #0969da }
line { stroke: #1f2328 } .strong { font-weight: 600 } .title { font-size: 17px }
@media (prefers-color-scheme: dark) {
  .page { fill: #0d1117 } text { fill: #f0f6fc } .quiet { fill: #9198a1 } .peer { fill: #59636e }
  .ours { fill: #4493f8 } line { stroke: #f0f6fc }
}
"""


def svg(results: Sequence[Result]) -> str:
    panel_height = PANEL_PADDING + ROW_HEIGHT * max(len(result.cpu) + len(result.failures) for result in results)
    height = HEAD_HEIGHT + MARGIN // 2 + panel_height * ((len(results) + 1) // 2)
    runs = len(results[0].cpu["gateway"])
    lines = [
        text(MARGIN, 32, "CPU per turn or token: shorter is better", "strong title"),
        text(MARGIN, 52, f"Median and range of {runs} runs. × is a multiple of the gateway, with Redis.", "quiet"),
    ]
    for index, result in enumerate(results):
        left, top = MARGIN + index % 2 * PANEL_WIDTH, HEAD_HEIGHT + index // 2 * panel_height
        lines += f'<g transform="translate({left} {top})">', *_panel(result), "</g>"
    return page("CPU of the gateway and its peers", height, lines)


def page(title: str, height: int, lines: Sequence[str]) -> str:
    """A chart that is two panels wide."""
    width = 2 * (MARGIN + PANEL_WIDTH)
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}" rx="8"/>',
    ]
    return "\n".join([*head, *lines, "</svg>\n"])


def _panel(result: Result) -> Iterator[str]:
    yield text(0, 26, result.workload.title, "strong")
    scale = BAR_WIDTH / max(max(samples) for samples in result.cpu.values())
    for row, name in enumerate([*result.cpu, *result.failures]):
        y = PANEL_PADDING + row * ROW_HEIGHT
        yield text(0, y + 4, name, "strong" if name == "gateway" else "quiet")
        if name in result.failures:
            yield text(NAME_WIDTH, y + 4, "fails as configured", "quiet")
            continue
        samples = result.cpu[name]
        least, most = (NAME_WIDTH + scale * extreme(samples) for extreme in (min, max))
        kind = "ours" if name == "gateway" else "peer"
        yield f'<rect class="{kind}" x="{NAME_WIDTH}" y="{y - 8}" width="{scale * median(samples):.1f}" height="16"/>'
        yield f'<line x1="{least:.1f}" x2="{most:.1f}" y1="{y}" y2="{y}"/>'
        label = report.quantity([median(samples)])
        if name != "gateway":
            label += f" · {report.rounded(1 / median(result.share_of(name)), 2)}×"
        yield text(most + 8, y + 4, label, "strong" if name == "gateway" else "quiet")


def text(x: float, y: float, words: str, classes: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{classes}">{escape(words)}</text>'
