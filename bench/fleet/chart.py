"""The fleet comparison as an SVG bar chart."""

from collections.abc import Callable, Iterator, Sequence

from bench.chart import BAR_WIDTH, HEAD_HEIGHT, MARGIN, PANEL_PADDING, PANEL_WIDTH, ROW_HEIGHT, page, text
from bench.fleet.comparison import Result

_NAME_WIDTH = 140
_PANELS: dict[str, tuple[Callable[[Result], float], str]] = {
    "Output tokens a second: longer is better": (lambda result: result.tokens_per_second, "{:,.0f}"),
    "A small team's chat, p95 wait: shorter is better": (lambda result: result.small_chat_p95, "{:.1f} s"),
}


def svg(results: Sequence[Result]) -> str:
    lines = [
        text(MARGIN, 32, "Coding agents on four simulated engines", "strong title"),
        text(MARGIN, 52, "By agents for each engine. One run each.", "quiet"),
    ]
    for index, (title, (value, form)) in enumerate(_PANELS.items()):
        lines.append(f'<g transform="translate({MARGIN + index * PANEL_WIDTH} {HEAD_HEIGHT})">')
        lines += text(0, 26, title, "strong"), *_bars(results, value, form), "</g>"
    return page("The gateway and smg on a simulated fleet", HEAD_HEIGHT + _row(len(results)), lines)


def _bars(results: Sequence[Result], value: Callable[[Result], float], form: str) -> Iterator[str]:
    scale = BAR_WIDTH / (max(map(value, results)) or 1)
    for row, result in enumerate(results):
        y, width = _row(row), scale * value(result)
        bar, words = ("ours", "strong") if result.router == "gateway" else ("peer", "quiet")
        yield text(0, y + 4, f"{result.agents} agents, {result.router}", words)
        yield f'<rect class="{bar}" x="{_NAME_WIDTH}" y="{y - 8}" width="{width:.1f}" height="16"/>'
        yield text(_NAME_WIDTH + width + 8, y + 4, form.format(value(result)), words)


def _row(index: int) -> int:
    return PANEL_PADDING + index * ROW_HEIGHT + index // 2 * ROW_HEIGHT // 2
