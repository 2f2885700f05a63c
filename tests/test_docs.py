"""Holds the manual and the docstrings to the code. `make docs` checks the links between pages.

A page's `python` blocks run as one script, in an empty folder. A `text` block straight after one
is its output, and a picture in `images/` is a file that it saves. `make pictures` keeps those.
"""

import doctest
import inspect
import os
import re
import shutil
from pkgutil import resolve_name

import pytest

import sparsekit as sk
from sparsekit.kernels.trainium import emulator
from tests.helpers import ROOT, run_python
from tests.pytorch.oracle import ignoring_torchs_warnings

MODULES = sk, sk.attention, sk.distributed, sk.files, sk.nn, sk.screening, sk.sharding, sk.solvers
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if getattr(module, name) not in MODULES
}
EXAMPLES = {value: name for name, value in PUBLIC.items() if callable(value)}
EXAMPLES |= {emulator.installed: "emulator.installed", emulator.profile: "emulator.profile"}
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
}
CODE = re.compile(r"^```python\n(.*?)^```(?:\s*^```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def wording(output):
    """Without the figures, whose last digits and timings depend on the machine."""
    return "".join(re.sub(r"[-+]?\d[\d.,]*(e[-+]?\d+)?", "#", output).split())


@ignoring_torchs_warnings
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if CODE.search(text)])
def test_a_page_prints_and_draws_what_it_shows(page, tmp_path, monkeypatch, capsys):
    blocks, outputs = zip(*CODE.findall(PAGES[page]), strict=True)
    script = "\n".join(blocks)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr("pyscf.scf.hf.MUTE_CHKFILE", True)  # PySCF leaves that file open.
    if "distributed" in script:  # A process joins its job for life.
        printed = run_python(f"import os, sparsekit; os.chdir({str(tmp_path)!r})\n{script}")
    else:
        exec(compile(script, page, "exec"), {"__name__": "__main__"})
        printed = capsys.readouterr().out
    for output in outputs:
        assert wording(output) in wording(printed), f"shown:\n{output}\nprinted:\n{printed}"
    for picture in re.findall(r"\]\(images/(.*?)\)", PAGES[page]):
        assert (tmp_path / picture).is_file(), f"the page's code does not save {picture}"
        if os.environ.get("SPARSEKIT_KEEP_PICTURES"):
            shutil.copy(tmp_path / picture, (ROOT / page).with_name("images") / picture)


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_the_links_of_a_page_outside_the_manual_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (ROOT / file).exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[file or page], re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{file}#{anchor}"


def test_the_api_pages_show_every_public_name():
    names = re.findall(r"^::: (\S+)", "\n".join(PAGES.values()), re.MULTILINE)
    shown = [resolve_name(name) for name in names]
    assert [name for name, value in PUBLIC.items() if value not in shown] == []


@ignoring_torchs_warnings
@pytest.mark.parametrize("value", EXAMPLES, ids=EXAMPLES.get)
def test_each_public_name_has_an_example_that_runs(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    members = [member for _, member in inspect.getmembers(value, inspect.isfunction)]
    ours = [value, *(member for member in members if member.__module__.startswith("sparsekit"))]
    text = "\n\n".join(inspect.getdoc(member) or "" for member in ours)
    examples = doctest.DocTestParser().get_doctest(text, {}, EXAMPLES[value], None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed
