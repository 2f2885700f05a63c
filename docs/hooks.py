"""What MkDocs needs to know of this repository's layout."""

import posixpath
import re
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


class PlainTypes(griffe.Extension):
    """Rewrites the types in NumPy-style docstrings that Griffe would show wrongly."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        def plain(line: re.Match[str]) -> str:
            # It takes the first of `{"a", "b"}` for the default, whatever the signature says.
            text = re.sub(r"{(.*?)}", lambda choices: choices[1].replace(",", " or"), line[0])
            return text.replace("`", "")

        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^\w[\w, ]* : .*", plain, obj.docstring.value)


def navigation() -> Iterator[dict[str, list[Any]]]:
    """The lists on the first page, in their order, and then the API."""
    for section in (ROOT / "docs" / "index.md").read_text("utf-8").split("\n## ")[1:]:
        links = re.findall(r"(?m)^- \[(.*?)\]\((?:\.\./)?(.*?)\)", section)
        yield {section.partition("\n")[0]: [{title: page} for title, page in links]}
    pages = sorted((ROOT / "docs" / "reference" / "api").glob("*.md"))
    yield {"API": [f"reference/api/{page.name}" for page in pages]}


@event_priority(50)  # Before mkdocstrings looks for the folder.
def on_config(config: MkDocsConfig) -> None:
    config.nav = ["index.md", *navigation()]
    # mkdocstrings reads the source without importing it, so lay it out as it is installed.
    installed = ROOT / "build" / "installed"
    shutil.rmtree(installed, ignore_errors=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        target = installed.joinpath(*package.split("."))
        shutil.copytree(ROOT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Pages link to the changelog, the examples and the results, which lie outside docs/."""
    results = ROOT.glob("benchmarks/results/*/*.md")
    for path in (ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.*"), *results):
        name = path.relative_to(ROOT).as_posix()
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Links are written for the repository. On the site, docs/ and the root are one folder."""
    folder = Path(page.file.src_dir or ROOT, page.file.src_uri).parent.relative_to(ROOT).as_posix()

    def on_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(f"{folder}/{link[0]}").removeprefix("docs/")
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return RELATIVE_LINK.sub(on_site, markdown)
