"""MkDocs hooks. They let pages that are written to be read as plain files work as a site too."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
LANGUAGES = {".py": "python", ".c": "c", ".go": "go", ".csv": "text"}  # of the examples


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for the changelog and for each example, which lie outside docs/."""
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "CHANGELOG.md", content=changelog.replace("](docs/", "](")))
    for example in sorted((ROOT / "examples").rglob("*")):
        if example.suffix in LANGUAGES:
            name = example.relative_to(ROOT).as_posix()
            page = f"# `{name}`\n\n```{LANGUAGES[example.suffix]}\n{example.read_text(encoding='utf-8')}```\n"
            files.append(File.generated(config, f"{name}.md", content=page))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point links at those pages, and show a `|` in a table's code without the backslash that GitHub needs."""
    site_root = posixpath.relpath(".", posixpath.dirname(page.file.src_uri) or ".")
    markdown = re.sub(r"\]\((?:\.\./)+CHANGELOG\.md", f"]({site_root}/CHANGELOG.md", markdown)
    markdown = re.sub(r"\]\((?:\.\./)+(examples/[\w./]+)\)", rf"]({site_root}/\1.md)", markdown)
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)
