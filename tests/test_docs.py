"""The manual's links and paths exist, and the output that it quotes is real."""

import re
from pathlib import Path

from loaders.models.families import FAMILIES
from scripts.write_model_table import ROWS, with_model_table
from tests.released.command_line import run_in_process

ROOT = Path(__file__).parents[1]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_table_of_architectures_is_what_its_script_writes():
    page = (ROOT / "docs/models.md").read_text()
    assert ROWS.keys() == FAMILIES.keys()
    assert page == with_model_table(page), "run python -m scripts.write_model_table"


def test_the_quoted_plan_is_what_the_command_prints():
    page = (ROOT / "docs/placement.md").read_text()
    arguments, quoted = re.search(r"(?s)```console\n\$ gpuloom (.*?)\n(.*?)```", page).groups()
    assert run_in_process("daemon", *arguments.split())[0] == quoted


def test_the_quoted_config_errors_are_what_the_command_prints(tmp_path):
    (tmp_path / "config.yml").write_text("network:\n  port: 70000\nmodel:\n  max_seq_length: 4096\n")
    errors = run_in_process("daemon", "check", folder=tmp_path)[1]
    assert f"```text\n{errors}```" in (ROOT / "docs/configuration.md").read_text()


def test_every_source_path_in_the_manual_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    named = re.findall(
        r"`((?:loaders|backends|endpoints|daemon|scripts|tests|examples|deploy)/[a-z_/.0-9]*)[` ]",
        "".join(page.read_text() for page in pages),
    )
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []
