"""The shape of the package: what importing it loads, which way imports point, and its examples."""

import ast
import doctest
import inspect
import re
import sys
from xml.etree import ElementTree

import pytest

import sparsekit as sk
import sparsekit.attention
import sparsekit.distributed
from benchmarks import chart
from tests.helpers import ROOT, run_python

LAYERS = {"kernels": 0, "sparsekit": 1, "solvers": 2, "screening": 2}
LOOK_UPWARD = (
    "sparsekit/__init__.py",
    "sparsekit/__main__.py",
    "sparsekit/cli/",
    "sparsekit/distributed/",
)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (sk, sk.attention, sk.distributed, sk.screening, sk.sharding, sk.solvers)
    for name in module.__all__
}
# These run with the gradient tests, on each device.
RUN_ELSEWHERE = ("cuda.md", "pytorch.md")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_SNIPPETS = [
    page
    for page in PAGES
    if "```python" in page.read_text("utf-8") and page.name not in RUN_ELSEWHERE
]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for folder, layer in LAYERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            if path.relative_to(ROOT).as_posix().startswith(LOOK_UPWARD):
                continue
            for name in imported_names(path):
                top, _, rest = name.partition(".")
                assert top == "sparsekit" or top not in LAYERS, f"{path} imports bare {top}"
                if top == "sparsekit":
                    assert LAYERS.get(rest.partition(".")[0], 1) <= layer, f"{path} imports {name}"


def test_importing_and_solving_load_no_extras():
    loaded = run_python(
        """
        import sys, sparsekit as sk
        sk.solve(sk.from_dense([[2.0, 1.0], [1.0, 2.0]]), [1.0, 1.0], method="cg")
        print(*{"torch", "triton", "matplotlib", "pyscf", "nki"} & set(sys.modules))
        """
    )
    assert not loaded.strip()


def test_the_modules_that_need_torch_load_when_first_named():
    found = run_python(
        """
        import sparsekit as sk
        print(sk.attention.BlockMask.__name__, sk.nn.SparseLinear.__name__, hasattr(sk, "other"))
        """
    )
    assert found.split() == ["BlockMask", "SparseLinear", "False"]


def test_a_missing_extra_gives_a_one_line_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"^this needs torch.*pip install torch$"):
        sk.from_dense([[1.0]]).to_torch()


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if callable(value)])
def test_each_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = PUBLIC[name]
    members = [member for _, member in inspect.getmembers(value, inspect.isfunction)]
    ours = [value, *(member for member in members if member.__module__.startswith("sparsekit"))]
    text = "\n\n".join(inspect.getdoc(member) or "" for member in ours)
    examples = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page, tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert snippets
    run_python("\n".join([f"import os, sparsekit; os.chdir({str(tmp_path)!r})", *snippets]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{file}#{anchor}"


def test_the_chart_shows_the_readmes_figures():
    rows, drawn = chart.headlines(), ElementTree.parse(chart.CHART).iterfind(".//{*}text")
    assert rows
    assert [text.text for text in drawn if text.text.endswith("×")] == [row.speedup for row in rows]
