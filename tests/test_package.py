"""The shape of the package: what importing it loads, and which way imports point."""

import ast
import re
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from xml.etree import ElementTree

import pytest

import sparsekit as sk
from benchmarks import summary
from tests.helpers import ROOT, run_python

LAYERS = {"kernels": 0, "sparsekit": 1, "solvers": 2, "screening": 2}
LOOK_UPWARD = "sparsekit.__main__", "sparsekit.cli", "sparsekit.distributed"
# The second runs one maker's compiler, by name.
MAY_NAME_A_BACK_END = "sparsekit.kernels.host", "sparsekit.cli.doctor"


def module_name(path):
    """The name under which a source file is installed."""
    parts = path.relative_to(ROOT).with_suffix("").parts
    parts = parts if parts[0] == "sparsekit" else ("sparsekit", *parts)
    return ".".join(parts).removesuffix(".__init__")


def imports_of(source, package, modules):
    """What `source` imports when it runs, at any depth: each module, and whether relatively."""
    pending = [ast.parse(source)]
    for node in pending:
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{origin}.{alias.name}" for alias in node.names):
                yield name if name in modules else origin, bool(node.level)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += (n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr))


def faults_in(sources):
    """How modules, given as `{name: (package, source)}`, break the rules of the layout."""
    graph = {}
    for name, (package, source) in sources.items():
        graph[name], own = set(), folder_of(name)
        for target, is_relative in imports_of(source, package, sources):
            if target.partition(".")[0] in LAYERS.keys() - {"sparsekit"}:
                yield f"{name} imports bare {target}"
            if target.partition(".")[0] != "sparsekit":
                continue
            graph[name].add(target)
            may_look_up = name == "sparsekit" or name.startswith(LOOK_UPWARD)
            if LAYERS[folder_of(target)] > LAYERS[own] and not may_look_up:
                yield f"{name} imports {target} from a higher layer"
            if is_relative != (folder_of(target) == own) and "sparsekit" not in (name, target):
                yield f"{name} imports {target}: be relative within a top-level folder, only"
            back_end = re.match(r"sparsekit\.kernels\.(cpu|cuda|trainium)\b", target)
            if back_end and not name.startswith((back_end[0], *MAY_NAME_A_BACK_END)):
                yield f"{name} imports the back end {target}"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield f"a cycle: {' <- '.join(error.args[1])}"


def folder_of(name):
    return next((folder for folder in name.split(".")[1:2] if folder in LAYERS), "sparsekit")


def test_imports_point_one_way():
    sources = {}
    for path in (path for folder in LAYERS for path in (ROOT / folder).rglob("*.py")):
        package = module_name(path.with_name("__init__.py"))
        sources[module_name(path)] = package, path.read_text("utf-8")
    assert list(faults_in(sources)) == []


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import kernels.masks", "bare"),
        ("from sparsekit.solvers import solve", "higher layer"),
        ("from ..kernels import masks", "relative"),
        ("from sparsekit._core.other import x", "relative"),
        ("from sparsekit.kernels.cpu.csr import x", "back end"),
        ("def f():\n from . import other", "cycle"),
    ],
)
def test_each_kind_of_bad_import_is_seen(source, fault):
    other = "from .one import y" if fault == "cycle" else ""
    sources = {"sparsekit._core.one": source, "sparsekit._core.other": other}
    (found,) = faults_in({name: ("sparsekit._core", text) for name, text in sources.items()})
    assert fault in found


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


def test_the_tables_and_the_chart_show_the_saved_results():
    for page in summary.SUMMARIES:
        assert summary.table(page) in page.read_text("utf-8"), "run python -m benchmarks.summary"
    drawn = [text.text for text in ElementTree.parse(summary.CHART).iterfind(".//{*}text")]
    shown = re.findall(r"\[([\d.]+×)\]", (ROOT / "README.md").read_text("utf-8"))
    assert [text for text in drawn if text.endswith("×")] == shown
