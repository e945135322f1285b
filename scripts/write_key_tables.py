"""Write the tables of keys in docs/configuration.md from the schema.

python -m scripts.write_key_tables
"""

import re
from pathlib import Path

from daemon.config.schema import SECTIONS, keys_of

MANUAL = Path(__file__).resolve().parent.parent / "docs" / "configuration.md"
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def shown(default: object) -> str:
    if default in (None, (), {}, ""):
        return "unset"
    if isinstance(default, bool):
        return f"`{str(default).lower()}`"
    if isinstance(default, tuple):
        return f"`{', '.join(default)}`"
    return f"`{default:g}`" if isinstance(default, float) else f"`{default}`"


def with_key_tables(manual: str) -> str:
    """Each section's table is the first under its heading."""
    for section, settings in SECTIONS.items():
        fields = ((key, settings.model_fields[key]) for key in keys_of(section))
        rows = "".join(
            f"| `{key}` | {shown(field.default)} | {field.description} |\n" for key, field in fields
        )
        start = manual.index(HEADER, manual.index(f"\n### {section}\n")) + len(HEADER)
        manual = manual[:start] + rows + re.sub(r"\A(\|.*\n)*", "", manual[start:])
    return manual


if __name__ == "__main__":
    MANUAL.write_text(with_key_tables(MANUAL.read_text(encoding="utf-8")), encoding="utf-8")
