"""The code in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def block_with(page, text):
    [block] = [block for block in blocks_of(page) if text in block]
    return block


def run(code, **names):
    exec(code, names)
    return names
