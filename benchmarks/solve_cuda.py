"""The whole default call on a GPU, from a host matrix to a host answer, beside CuPy's CG."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import scipy.sparse as sp
import torch

import sparsekit as sk
from benchmarks import engineering, problems
from benchmarks.harness import Table, duration, race, ratio
from benchmarks.solve import checker, course, three_meshes

_MOST_STEPS = 20_000


def run() -> None:
    if not (torch.cuda.is_available() and find_spec("cupy")):
        print("\nThe solves on a GPU need one, and CuPy.")
        return
    _compare("No options, to 1e-8, copies included", meshes := three_meshes(large=True))
    uploads(meshes)
    definite = [family for family, kind in engineering.SYSTEMS.items() if kind == "definite"]
    systems = {family.__name__: engineering.load(family) for family in definite}
    cube = problems.cached(problems.elasticity, 42)[:2]
    _compare("The same for definite engineering systems", {"elasticity": cube, **systems})


def uploads(systems: dict[str, Any]) -> None:
    from cupyx.scipy.sparse import csr_matrix

    def waited_for(upload: Any, *arguments: Any) -> Any:
        return lambda: (upload(*arguments), torch.cuda.synchronize())

    columns = "matrix", '`A.to("cuda")`', "CuPy's `csr_matrix(A)`", "vs CuPy"
    table = Table("Checking, uploading and packing a host matrix", *columns)
    for name, (A, _) in systems.items():
        contenders = {
            "ours": waited_for(sk.from_scipy(A).to, "cuda"),
            "peer": waited_for(csr_matrix, sp.csr_matrix(A)),
        }
        ours, peer = race(contenders, rounds=2).values()
        table.add(name, duration(ours), duration(peer), ratio(peer / ours))


def _compare(title: str, systems: dict[str, Any]) -> None:
    columns = "problem", "unknowns", "`sk.solve`", "by", "CuPy's CG with Jacobi", "vs CuPy"
    table, speedups = Table(title, *columns), []
    for name, (A, b) in systems.items():
        check, result = checker(A, b), sk.solve(A, b, device="cuda")
        check(result.x)
        contenders = {"ours": partial(sk.solve, A, b, device="cuda")}
        if _cupy(A, b) is not None:
            contenders["peer"] = partial(_cupy, A, b)
        ours, *peer = race(contenders, rounds=3, warm_up=False).values()
        speedups += [seconds / ours for seconds in peer]
        cells = (duration(peer[0]), ratio(speedups[-1])) if peer else ("does not converge", "")
        table.add(name, f"{len(b):,}", duration(ours), course(result), *cells)
    table.add("geometric mean", *[""] * 4, ratio(*speedups))


def _cupy(A: Any, b: Any) -> Any:
    import cupy
    from cupyx.scipy.sparse import csr_matrix, linalg

    on_device = csr_matrix(sp.csr_matrix(A))
    inverse = 1 / on_device.diagonal()
    M = linalg.LinearOperator(A.shape, lambda r: inverse * r, dtype=A.dtype)
    x, failed = linalg.cg(on_device, cupy.asarray(b), rtol=1e-8, maxiter=_MOST_STEPS, M=M)
    return None if failed else x.get()
