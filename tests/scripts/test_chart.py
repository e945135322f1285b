from xml.etree import ElementTree

import pytest

from scripts import chart

HEADER = "| Workload | gpuloom | mini-sglang | Limit | Note |\n|---|---|---|---|---|\n"
PAGE = f"""| Workload | Requests |
|---|---|
| `single` | 1 |

{HEADER}| `full` <&>, tokens/s | **9,000** | 6,000 | 12,000 | any |
| `prompt`, ms | 100 | 160.0 | 80 | |
| `team`, tokens/s | 500 | - | 400 | |
| `single` in 4 bits, tokens/s | 400 | | | |

{HEADER}| `later`, ms | 1 | 1 | 1 | |
"""


def test_bars_are_fractions_of_the_limit_and_carry_their_figures(tmp_path, capsys):
    (tmp_path / "page.md").write_text(PAGE, encoding="utf-8-sig", newline="\r\n")
    chart.main([str(tmp_path / "page.md")])
    image = ElementTree.parse(tmp_path / "page.svg")
    bars = [box for box in image.findall("{*}rect") if box.get("height") == str(chart.BAR_PX)]
    limit_px = chart.BARS_WIDTH_PX / 1.25
    assert [float(bar.get("width")) / limit_px for bar in bars] == pytest.approx([0.75, 0.5, 0.8, 0.5, 1.25])
    texts = {text.text for text in image.findall("{*}text")}
    assert {"full <&>, tokens/s", "limit 12,000", "9,000 (75%)", "100 (80%)", "500 (125%)"} <= texts
    assert "later, ms" not in texts
    assert "Left out 'single in 4 bits, tokens/s'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("# Speed\n", "no table's header"),
        (HEADER, "no row with both"),
        (HEADER + "| `prompt`, ms | 90 | 102 to 110 | 77 |", "'102 to 110' in the row 'prompt, ms'"),
        (HEADER + "| `prompt`, ms | 0 | 102 | 77 |", "not a positive number"),
        (HEADER + "| `prompt`, ms | 90 |", "fewer than 4 cells"),
    ],
)
def test_a_table_that_cannot_be_drawn_leaves_the_chart_alone(tmp_path, page, message):
    (tmp_path / "page.md").write_text(page)
    (tmp_path / "old.svg").write_text("old")
    with pytest.raises(SystemExit, match=message):
        chart.main([str(tmp_path / "page.md"), str(tmp_path / "old.svg")])
    assert (tmp_path / "old.svg").read_text() == "old"
