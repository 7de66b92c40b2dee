"""Reads the manual's pages and code examples."""

import re
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
PAGES = [*sorted(PROJECT_ROOT.glob("*.md")), *sorted(PROJECT_ROOT.glob("docs/*.md"))]


def read_code_blocks(language, page_pattern="*"):
    """Return the content of each fenced code block in `language`, on the pages that match `page_pattern`."""
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [code for page in PAGES if page.match(page_pattern) for code in pattern.findall(page.read_text())]
