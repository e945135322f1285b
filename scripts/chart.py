"""Draw the performance page's table as a chart: each workload's figures as fractions of its limit.

python -m scripts.chart [SOURCE [TARGET]]
"""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import takewhile
from pathlib import Path

DOCS_FOLDER = Path(__file__).resolve().parent.parent / "docs"
OWN_COLOUR, PEER_COLOUR = "#2f81f7", "#c9822b"
HEADER = ["Workload", "gpuloom", "PEER", "Limit"]
# An image cannot see the page behind it. This grey has a contrast above 4 with both white and near-black.
INK = "#777777"
WIDTH_PX, BARS_LEFT_PX, BARS_WIDTH_PX = 860, 200, 520
TOP_PX, ROW_PX, BAR_PX = 44, 58, 20


class ChartError(Exception):
    """The page has no table that can be drawn."""


@dataclass(frozen=True)
class Bar:
    server: str
    figure: str
    fraction: float  # Of the limit's speed.


@dataclass(frozen=True)
class Row:
    workload: str
    limit: str
    bars: Sequence[Bar]


def read_table(page: str) -> list[Row]:
    """An empty cell or a dash means no figure. A row with no limit has no bars."""
    lines = iter(page.splitlines())
    header = next(
        (cells for cells in map(_cells, lines) if [*cells[:2], "PEER", *cells[3:4]] == HEADER), None
    )
    if not header:
        raise ChartError(f"no table's header starts with | {' | '.join(HEADER)} |")
    next(lines, None)  # Skip the rule under the header.
    rows = [_read_row(line, header[1:3]) for line in takewhile(lambda line: "|" in line, lines)]
    if not any(row.bars for row in rows):
        raise ChartError("the table has no row with both a figure and a limit")
    return rows


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in re.sub(r"[`*]", "", line).strip().removeprefix("|").split("|")]


def _read_row(line: str, servers: Sequence[str]) -> Row:
    cells = _cells(line)
    if len(cells) < len(HEADER):
        raise ChartError(f"the row {line!r} has fewer than {len(HEADER)} cells")
    workload, *figures, limit = cells[: len(HEADER)]
    limit_value = _number(limit, workload)
    lower_is_better = re.search(r"\bms\b", workload)
    bars = [
        Bar(server, figure, limit_value / value if lower_is_better else value / limit_value)
        for server, figure in zip(servers, figures, strict=True)
        if limit_value and (value := _number(figure, workload))
    ]
    return Row(workload, limit, bars)


def _number(cell: str, workload: str) -> float | None:
    if cell in ("", "-"):
        return None
    if re.fullmatch(r"\d+(,\d{3})*(\.\d+)?", cell) and (value := float(cell.replace(",", ""))):
        return value
    raise ChartError(f"{cell!r} in the row {workload!r} is not a positive number")


def draw(rows: Sequence[Row]) -> str:
    # Steps that mix prefill and decode can pass the limit.
    limit_width_px = BARS_WIDTH_PX / max(1, *(bar.fraction for row in rows for bar in row.bars))
    limit_x = BARS_LEFT_PX + limit_width_px
    height_px = TOP_PX + ROW_PX * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH_PX}" height="{height_px}" '
        f'viewBox="0 0 {WIDTH_PX} {height_px}" role="img" font-family="sans-serif" font-size="14">',
        "<title>Speed as a share of the limit; longer is faster</title>",
        _text(4, 24, "Longer is faster"),
        _text(limit_x, 24, "Limit", anchor="middle"),
        f'<path d="M{limit_x:.1f} 32V{height_px - 8}" stroke="{INK}" stroke-dasharray="4 3"/>',
    ]
    for number, server in enumerate(dict.fromkeys(bar.server for row in rows for bar in row.bars)):
        x = BARS_LEFT_PX + 110 * number
        parts += [_box(x, 12, 14, 14, server), _text(x + 20, 24, server)]
    for number, row in enumerate(rows):
        top = TOP_PX + ROW_PX * number
        parts += [_text(4, top + 15, row.workload), _text(4, top + 37, f"limit {row.limit}")]
        for index, bar in enumerate(row.bars):
            y = top + (BAR_PX + 2) * index
            parts.append(_box(BARS_LEFT_PX, y, limit_width_px * bar.fraction, BAR_PX, bar.server))
            # The labels have their own column, so that the limit's line never crosses them.
            parts.append(
                _text(BARS_LEFT_PX + BARS_WIDTH_PX + 12, y + 15, f"{bar.figure} ({bar.fraction:.0%})")
            )
    return "\n".join([*parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, server: str) -> str:
    colour = OWN_COLOUR if server == "gpuloom" else PEER_COLOUR
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y}" fill="{INK}" text-anchor="{anchor}">{escape(text)}</text>'


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        type=Path,
        default=DOCS_FOLDER / "performance.md",
        help="default: docs/performance.md",
    )
    add("target", nargs="?", type=Path, help="default: the source's path, ending in .svg")
    options = parser.parse_args(arguments)
    target = options.target or options.source.with_suffix(".svg")
    try:
        rows = read_table(options.source.read_text(encoding="utf-8-sig"))
        target.write_text(draw([row for row in rows if row.bars]), encoding="utf-8")
    except (ChartError, UnicodeDecodeError) as error:
        sys.exit(f"error: {options.source}: {error}")
    except OSError as error:
        sys.exit(f"error: {error}")
    for row in rows:
        if not row.bars:
            print(f"Left out {row.workload!r}, which lacks a figure or a limit")
    print(f"Wrote {target}")


if __name__ == "__main__":
    main()
