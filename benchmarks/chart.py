"""Draws the README's chart from the recorded results: `python -m benchmarks.chart`."""

import json
from collections.abc import Iterator
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
CHART = Path(__file__).parents[1] / "docs" / "speed.svg"

# A title, the benchmark, and the names of its two measurements.
_JOBS = [
    ("Reshard", "reshard", "reshard: dcp.load + dcp.save on 2 ranks", "reshard: ckpt"),
    ("To one file", "convert", "convert: dcp_to_torch_save", "convert: ckpt"),
    ("Export as int8", "export", "export: consolidate, load, quantize, save", "export: ckpt"),
]
_PANELS = [("seconds", "Time for 2 GiB, on 2 cores", "{:.1f} s"), ("peak_mib", "Peak memory of a process", "{:,} MiB")]
_TOOLS = [("stock", "#9aa4b2"), ("ckpt", "#1f6feb")]
_LEFT = 120
_PANEL = 340
_BAR = 215
_TOP = 40
_ROW = 52


def _marks() -> Iterator[str]:
    results = json.loads(RESULTS.read_text())
    for row, (title, *_) in enumerate(_JOBS):
        yield f'<text x="12" y="{_TOP + row * _ROW + 23}">{title}</text>'
    for panel, (field, title, label) in enumerate(_PANELS):
        values = [[results[benchmark][name][field] for name in names] for _, benchmark, *names in _JOBS]
        x = _LEFT + panel * _PANEL
        largest = max(map(max, values))
        yield f'<text x="{x}" y="24" font-weight="bold">{title}</text>'
        for row, pair in enumerate(values):
            for n, (value, (tool, colour)) in enumerate(zip(pair, _TOOLS)):
                y = _TOP + row * _ROW + 20 * n
                width = round(_BAR * value / largest)
                yield f'<rect x="{x}" y="{y}" width="{width}" height="17" fill="{colour}"/>'
                yield f'<text x="{x + width + 6}" y="{y + 13}">{tool} {label.format(value)}</text>'


def draw() -> str:
    size = f'width="{_LEFT + len(_PANELS) * _PANEL}" height="{_TOP + len(_JOBS) * _ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *_marks(), "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw())
