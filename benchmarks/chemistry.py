"""What chemists run: density fitting, gradients, and the methods that follow an SCF.

PySCF runs with its defaults, and with all the memory that it needs to work in core.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from pyscf import lib, scf
from threadpoolctl import threadpool_limits

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, race, ratio, seconds
from benchmarks.molecules import molecule
from sparsekit import screening

LARGE = "c20h42/def2-svp", "water20/def2-svp"


def run() -> None:
    for part in fitted, choices, gradient, afterwards:
        part()
    if torch.cuda.is_available():
        cuda()


def fitted(cases: Sequence[str] = ("benzene/cc-pvtz", *LARGE)) -> None:
    """The gain in J and K is split at PySCF's own dense algorithm, run with NumPy's BLAS."""
    _warm_up()
    table = Table(
        "Fitted RHF against density_fit()",
        *("molecule", "functions", "pairs kept", "energy error", "its bound"),
        *("SCF, PySCF", "SCF, ours", "gain", "MB, PySCF", "MB, ours", "gain"),
    )
    shares = []
    for case in cases:
        theirs = scf.RHF(_molecule(case)).density_fit()
        ours = screening.accelerate(theirs)
        times = seconds(theirs.kernel), seconds(ours.kernel)
        tensor = ours.tensors[0]
        sizes = theirs.with_df._cderi.nbytes, tensor.nbytes
        table.add(
            *(case, tensor.nao, f"{tensor.kept_fraction:.0%}"),
            *(f"{_difference(ours, theirs):.0e}", f"{ours.energy_error_bound():.0e}"),
            *(*map(duration, times), ratio(times[0] / times[1])),
            *(*(f"{size / 1e6:,.0f}" for size in sizes), ratio(sizes[0] / sizes[1])),
        )
        shares.append(_shares(ours, theirs))
    table = Table(
        "One fitted J and K",
        *("molecule", "PySCF", "dense in NumPy", "ours", "gain from BLAS", "gain from the rest"),
    )
    for case, (pyscf, numpy, screened) in zip(cases, shares, strict=True):
        gains = ratio(pyscf / numpy), ratio(numpy / screened)
        table.add(case, *map(duration, (pyscf, numpy, screened)), *gains)


def _shares(ours: Any, theirs: Any) -> list[float]:
    mol, dm, results = ours.mol, theirs.make_rdm1(), []
    contenders = {
        "PySCF": lambda: results.append(theirs.get_jk(mol, dm)),
        "NumPy": lambda: results.append(_dense_jk(theirs.with_df._cderi, dm)),
        "ours": lambda: results.append(ours.get_jk(mol, dm)),
    }
    times = race(contenders, rounds=3 if mol.nao < 300 else 1, warm_up=False)
    for result in results[1:]:
        close_to(np.array(results[0]), 1e-9)(result)
    return list(times.values())


def _dense_jk(cderi: Any, dm: Any) -> Any:
    occupied = dm.mo_occ > 0
    orbitals = dm.mo_coeff[:, occupied] * np.sqrt(dm.mo_occ[occupied])
    packed = lib.pack_tril(2 * dm - np.diag(dm.diagonal()))
    K, square = np.zeros(dm.shape), np.empty((240, *dm.shape))
    for first in range(0, len(cderi), len(square)):
        B = lib.unpack_tril(cderi[first : first + len(square)], out=square)
        half = (orbitals.T @ B).reshape(-1, len(dm))
        K += half.T @ half
    return lib.unpack_tril(cderi @ packed @ cderi), K


def choices(
    cases: Sequence[str] = ("benzene/def2-svp", "water8/def2-svp", "benzene/def2-tzvp"),
) -> None:
    _warm_up()
    table = Table(
        "Exact, screened and fitted RHF: the time, and the MB of integrals",
        *("molecule", "functions", "PySCF", "screened", "density_fit()", "screened and fitted"),
        "error of fitting",
    )
    for case in cases:
        mol, cells, energies = _molecule(case), [], []
        for plain in scf.RHF(mol), scf.RHF(mol).density_fit():
            ours = screening.accelerate(plain)
            times = seconds(plain.kernel), seconds(ours.kernel)
            _difference(ours, plain)
            theirs = plain.with_df._cderi if ours.tensors else plain._eri
            sizes = theirs.nbytes, (ours.tensors or ours.stores)[0].nbytes
            cells += [f"{duration(t)}, {s / 1e6:,.0f}" for t, s in zip(times, sizes, strict=True)]
            energies.append(plain.e_tot)
        table.add(case, mol.nao, *cells, f"{abs(energies[1] - energies[0]):.0e}")


def gradient(cases: Sequence[str] = ("c10h22/6-31g", "benzene/def2-svp")) -> None:
    _warm_up()
    table = Table("The RHF gradient", "molecule", "PySCF", "ours", "gain", "largest difference")
    for case in cases:
        ours = screening.accelerate(scf.RHF(_molecule(case))).run()
        gradients = ours.undo_screening().nuc_grad_method(), ours.nuc_grad_method()
        times = [seconds(each.kernel) for each in gradients]
        if not (error := np.abs(gradients[0].de - gradients[1].de).max()) <= 1e-7:
            raise AssertionError(f"the gradient is off by {error:.1e}")
        table.add(case, *map(duration, times), ratio(times[0] / times[1]), f"{error:.0e}")


def afterwards(cases: Sequence[str] = ("benzene/6-31g", "benzene/6-31g*")) -> None:
    _warm_up()
    table = Table("RHF and then another method", "molecule", "method", "PySCF", "ours", "gain")
    methods: dict[str, Callable[[Any], Any]] = {
        "MP2": lambda mf: mf.MP2(),
        "CASSCF(4, 4)": lambda mf: mf.CASSCF(4, 4),
    }
    for case in cases:
        mol = _molecule(case)
        for name, method in methods.items():
            done: dict[str, Any] = {}
            wraps = {"PySCF": lambda mf: mf, "ours": screening.accelerate}
            both = {
                who: partial(_follow, mol, wrap, method, done, who) for who, wrap in wraps.items()
            }
            times = race(both, rounds=3 if name == "MP2" or mol.nao < 60 else 1, warm_up=False)
            if not (error := abs(done["ours"] - done["PySCF"])) <= 1e-6:
                raise AssertionError(f"{name} is off by {error:.1e} hartree")
            table.add(
                case, name, *map(duration, times.values()), ratio(times["PySCF"] / times["ours"])
            )


def _follow(mol: Any, wrap: Any, method: Any, energies: dict[str, Any], who: str) -> None:
    energies[who] = method(wrap(scf.RHF(mol)).run()).run().e_tot


def cuda(cases: Sequence[str] = LARGE[:1]) -> None:
    _warm_up()
    threads = sk.get_num_threads()
    table = Table(
        f"Fitted J and K on {torch.cuda.get_device_name()}, from the host and back",
        *("molecule", "PySCF, 2 threads", f"PySCF, {threads}", f"ours, {threads}", "GPU"),
        *("gain on PySCF, 2", f"on ours, {threads}", f"SCF, ours, {threads}", "SCF, GPU"),
        "difference in energy",
    )
    for case in cases:
        table.add(case, *_on_cuda(_molecule(case)))


def _on_cuda(mol: Any) -> list[str]:
    theirs = scf.RHF(mol).density_fit()
    cpu, gpu = (screening.accelerate(theirs, device=device) for device in ("cpu", "cuda"))
    screening.accelerate(scf.RHF(_molecule("water/sto-3g")), device="cuda").density_fit().run()
    whole, dm = (seconds(cpu.kernel), seconds(gpu.kernel)), cpu.make_rdm1()
    objects = {"PySCF": theirs, "cpu": cpu, "gpu": gpu}
    contenders = {name: partial(mf.get_jk, mol, dm) for name, mf in objects.items()}
    one = race(contenders, close_to(np.array(contenders["cpu"]()), 1e-9), rounds=2)
    with threadpool_limits(2):
        on_two = seconds(contenders["PySCF"])
    return [
        *map(duration, (on_two, *one.values())),
        *(ratio(on_two / one["gpu"]), ratio(one["cpu"] / one["gpu"])),
        *(*map(duration, whole), f"{_difference(gpu, cpu):.0e}"),
    ]


def _molecule(case: str) -> Any:
    return molecule(*case.split("/"))


def _difference(ours: Any, theirs: Any) -> float:
    error = float(abs(ours.e_tot - theirs.e_tot))
    if not (ours.converged and theirs.converged and error <= 1e-8):
        raise AssertionError(f"{type(ours).__name__} is off by {error:.1e} hartree")
    return error


@cache
def _warm_up() -> None:
    """Load each side's libraries and kernels, on the same number of threads."""
    lib.num_threads(sk.get_num_threads())
    for wrap in screening.accelerate, lambda mf: mf:
        mf = wrap(scf.RHF(_molecule("water/def2-svp")))
        mf.density_fit().run()
        mf.run().MP2().run()
        mf.nuc_grad_method().kernel()
