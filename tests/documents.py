"""The examples in the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    """The Python code under each heading of a page."""
    sections = re.split(r"^#+ (.+)$", (ROOT / page).read_text(encoding="utf-8"), flags=re.M)[1:]
    code = ("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)) for text in sections[1::2])
    return {heading: block for heading, block in zip(sections[::2], code, strict=True) if block}
