"""Products survive the loss of any private name of Numba or torch."""

import ast
import inspect
import re
import runpy
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import numba
import pytest
import torch

import sparsekit as sk
from sparsekit.kernels.runtime import numba_internals, torch_internals
from tests.helpers import ROOT, run_python

NUMBA_NAMES = re.findall(r'"([\w.]+:[\w.]+)"', Path(numba_internals.__file__).read_text("utf-8"))
TORCH_NAMES = [
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._functorch.is_gradtrackingtensor",
    "_C._functorch.is_legacy_batchedtensor",
    "_C._are_functorch_transforms_active",
    "_C._len_torch_dispatch_stack",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._dynamo.guards._empty_strided_cpu",
    "_foreach_copy_",
]
# Numba needs these names itself, so they are gone only while sparsekit looks for them.
WITHOUT_NUMBAS_NAMES = """
import re, sys, threading, numba, numpy as np, pytest, scipy.sparse
from pkgutil import resolve_name
found = list(map(owner_and_name, sys.argv[1:]))
with pytest.MonkeyPatch.context() as patch:
    for owner, name in found:
        patch.delattr(owner, name)
    import sparsekit as sk
sk.set_num_threads(2)
S = scipy.sparse.random_array((999, 999), density=0.1, format="csr", rng=0)
A, x = sk.from_scipy(S), np.arange(999.0)
assert np.array_equal(A @ x, S @ x)
assert "sparsekit_0" in [thread.name for thread in threading.enumerate()]
A.indices[-9] = 999
with pytest.raises(ValueError, match="expected 0 <= index < 999"):
    A @ x
"""


def owner_and_name(path):
    """Where a name that `numba_internals` looks for is defined, and its last part."""
    owner, name = re.fullmatch(r"(.*)[.:](\w+)", f"numba.{path}").groups()
    found = resolve_name(owner)
    return next(each for each in getattr(found, "__mro__", [found]) if name in vars(each)), name


@pytest.mark.skipif(not numba_internals._IS_CHECKED, reason="a Numba that has not been checked")
@pytest.mark.parametrize("path", NUMBA_NAMES)
def test_the_loss_of_each_of_numbas_names_is_noticed(path, monkeypatch):
    def found():
        names = runpy.run_path(numba_internals.__file__)
        flags = "CAN_CACHE", "HAS_NATIVE_CALLS", "compiler_lock", "_runtime"
        return all(names[flag] for flag in flags)

    assert found()
    monkeypatch.delattr(*owner_and_name(path))
    assert not found()


def test_an_unchecked_numba_keeps_the_cache_but_not_the_native_calls(monkeypatch):
    monkeypatch.setattr(numba, "__version__", "0.99.0")
    names = runpy.run_path(numba_internals.__file__)
    assert (names["CAN_CACHE"], names["HAS_NATIVE_CALLS"]) == (numba_internals.CAN_CACHE, False)


def test_a_threaded_product_needs_none_of_numbas_names():
    # Importing Numba's extension API needs the options, so only their members can go.
    paths = [path for path in NUMBA_NAMES if not path.endswith("Options")]
    run_python(inspect.getsource(owner_and_name) + WITHOUT_NUMBAS_NAMES, *paths)


class Without:
    """A module as it would be without one name. Torch itself still needs the real one."""

    def __init__(self, module, path):
        self._module, (self._first, _, self._rest) = module, path.partition(".")

    def __getattr__(self, name):
        if name == self._first and not self._rest:
            raise AttributeError(name)
        found = getattr(self._module, name)
        return Without(found, self._rest) if name == self._first else found


@pytest.mark.parametrize("path", TORCH_NAMES)
def test_products_need_none_of_torchs_names(path, monkeypatch):
    modules = {"torch": Without(sys.modules["torch"], path)}
    monkeypatch.setattr(torch_internals, "sys", SimpleNamespace(modules=modules))
    D, x = torch.tensor([[2.0, 0.0], [1.0, 3.0]]), torch.tensor([1.0, 10.0])
    A, values = sk.from_dense(D), torch.tensor([2.0, 1.0, 3.0], requires_grad=True)
    op = A.to("cpu")
    assert (A @ x).tolist() == (op.with_values(values.detach()) @ x).tolist() == [2, 31]
    (op.with_values(values) @ x).sum().backward()
    assert values.grad.tolist() == [1, 1, 10]
    assert torch.vmap(op.matvec)(torch.eye(2)).equal(D.T)
    assert torch.func.grad(lambda y: y @ op.matvec(x))(x).tolist() == [2, 31]
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda y: op.matvec(y).sum())(x)
    with torch.autograd.graph.save_on_cpu():
        assert torch_internals.may_hook_saved_tensors()
    torch_internals.copy_each([copy := torch.zeros(2)], [x])
    assert copy.equal(x)
    assert torch_internals.allocator((2, 3), x.dtype, x.device)().stride() == (3, 1)


def test_private_names_are_used_nowhere_else():
    private = re.compile(r"numba\.(?!extending)[a-z]+\.|torch(\.\w+)*\._[^_]|.*\._C\b")
    for folder in "kernels", "screening", "solvers", "sparsekit":
        for path in (ROOT / folder).rglob("*.py"):
            text = path.read_text("utf-8")
            if path.stem.endswith("_internals") or not re.search(
                r"numba\.|torch.*[. ]_|\._C", text
            ):
                continue
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.ImportFrom):
                    assert not any(private.match(f"{node.module}.{a.name}") for a in node.names), (
                        path
                    )
                elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                    assert not private.match(ast.unparse(node)), f"{path}:{node.lineno}"
