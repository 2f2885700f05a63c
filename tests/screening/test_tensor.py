"""The fitted tensor against PySCF's unscreened one, in memory, on disk and on a GPU.

Without a GPU, the code for one runs on tensors in the host's memory.
"""

import collections
import math
from functools import cache

import numpy as np
import psutil
import pytest
import torch
from pyscf import df, lib, scf

import sparsekit as sk
from sparsekit import screening
from sparsekit.screening._fitting import device, orbitals
from sparsekit.screening._fitting.tensor import FittedTensor
from sparsekit.screening._kernels import fitting
from tests.helpers import DEVICES, HAS_GPU, draw
from tests.screening.molecules import KINDS, energy, exact_jk, molecule, symmetric, water

needs_cuda = pytest.mark.skipif("cuda" not in DEVICES, reason="needs Triton")
PLACES = ["memory", "disk", "both", pytest.param("cuda", marks=needs_cuda)]


@cache
def reference(kind):
    """The auxiliary basis, PySCF's tensor, and the fitted integrals."""
    auxmol = df.make_auxmol(molecule(kind), "weigend")
    cderi = df.incore.cholesky_eri(molecule(kind), auxmol=auxmol)
    B = lib.unpack_tril(cderi)
    return auxmol, cderi, np.tensordot(B, B, (0, 0))


def tensor(kind="chain", place="memory", threshold=1e-10):
    def build(budget):
        where = "cuda" if place == "cuda" else "cpu"
        return FittedTensor(molecule(kind), reference(kind)[0], threshold, budget, where, False)

    built = build(0 if place == "disk" else math.inf)
    if place == "both":
        built = build(built.workspace_nbytes + built.nbytes / 2)
        assert 0 < built.resident_nbytes <= built.nbytes / 2
    else:
        assert built.resident_nbytes == (built.nbytes if place == "memory" else 0)
    return built


def densities(rng, n):
    thin, other = rng.standard_normal((2, n, max(n // 5, 1)))
    low_rank = [thin @ thin.T, thin @ thin.T - other @ other.T, thin @ other.T, np.zeros((n, n))]
    return np.array([*low_rank, symmetric(rng, n), rng.standard_normal((n, n))])


@pytest.mark.parametrize("place", ["memory", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("kind", KINDS)
def test_j_and_k_are_pyscfs_for_every_kind_of_basis(rng, kind, place):
    built = tensor(kind, place, 1e-14)
    dms = densities(rng, built.nao)
    expected = exact_jk(reference(kind)[2], dms)
    np.testing.assert_allclose(built.get_jk(dms), expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("threshold", [1e-4, 1e-10, 1e3])
def test_each_integral_is_within_the_threshold_and_j_and_k_within_the_bound(rng, place, threshold):
    built, eri = (
        tensor("chain", "disk" if threshold > 1 and place == "both" else place, threshold),
        reference("chain")[2],
    )
    B = lib.unpack_tril(built.expanded(0, built.naux))
    assert built.kept_fraction < 0.95
    assert np.abs(np.tensordot(B, B, (0, 0)) - eri).max() <= threshold
    dm = draw(rng, (3, 1, built.nao, built.nao), complex)
    error = np.abs(built.get_jk(dm) - exact_jk(eri, dm)).max()
    assert error <= built.error_bound(dm) < 1e3 * error


@pytest.mark.parametrize("place", PLACES)
def test_any_range_of_rows_is_pyscfs_and_j_and_k_come_alone(rng, place):
    built, cderi = tensor(place=place), reference("chain")[1]
    for start, stop in (0, 1), (5, 70), (64, len(cderi)):
        np.testing.assert_allclose(built.expanded(start, stop), cderi[start:stop], atol=1e-10)
    dm = symmetric(rng, built.nao)
    (J, K), only_j, only_k = (
        built.get_jk(dm),
        built.get_jk(dm, True, False),
        built.get_jk(dm, False),
    )
    assert only_j[1] is only_k[0] is None
    np.testing.assert_allclose([only_j[0], only_k[1]], [J, K], atol=1e-13, rtol=0)


def test_results_depend_neither_on_threads_nor_on_the_disk(rng, monkeypatch):
    monkeypatch.setattr("sparsekit.screening._fitting.host._WORTH_THREADS", 0)
    monkeypatch.setattr("sparsekit.screening._fitting.tensor._ROWS_A_STEP", 20)
    dms, results = densities(rng, molecule().nao), []
    try:
        for threads, place in (1, "memory"), (3, "both"):
            sk.set_num_threads(threads)
            with lib.with_omp_threads(threads):
                results.append(tensor(place=place).get_jk(dms))
    finally:
        sk.set_num_threads(None)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("place", ["memory", pytest.param("cuda", marks=needs_cuda)])
def test_wide_densities_and_long_tensors_are_taken_in_parts(rng, monkeypatch, place):
    monkeypatch.setattr(orbitals, "MOST_ORBITALS", 7)
    monkeypatch.setattr(device, "_SLAB_NBYTES", 1)
    dms = densities(rng, molecule().nao)
    expected = exact_jk(reference("chain")[2], dms)
    np.testing.assert_allclose(tensor(place=place, threshold=0).get_jk(dms), expected, atol=1e-10)


@pytest.mark.parametrize(("n", "width"), [(1, 32), (7, 512), (97, 544), (203, 1056)])
def test_products_of_halves_cross_every_edge_of_a_tile(rng, n, width):
    left, right = rng.standard_normal((2, n + fitting.SPARE_ROWS, width))
    left[n:] = right[n:] = np.nan
    for lower_only, part in (False, np.asarray), (True, np.tril):
        out = np.ones((n, n))
        fitting.add_products(left, right, -1, lower_only, out)
        np.testing.assert_allclose(part(out), part(1 - left[:n] @ right[:n].T), atol=1e-11, rtol=0)


def test_a_density_costs_as_much_as_its_rank(rng):
    found = [orbitals.factorise(dm) for dm in densities(rng, 40)]
    assert [sum(term.left.shape[1] for term in terms) for terms in found] == [8, 16, 8, 0, 40, 40]


def test_the_file_has_no_name_goes_with_the_tensor_and_a_full_disk_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(lib.param, "TMPDIR", str(tmp_path))
    built, descriptors = tensor(place="disk"), psutil.Process().num_fds
    assert not list(tmp_path.iterdir())
    while_in_use = descriptors()
    del built
    assert descriptors() == while_in_use - 1
    monkeypatch.setattr("shutil.disk_usage", lambda _: collections.namedtuple("Usage", "free")(10))
    with pytest.raises(OSError, match="raise max_memory, or set PYSCF_TMPDIR"):
        tensor(place="disk")


@needs_cuda
@pytest.mark.parametrize("only_dfj", [False, True])
def test_an_scf_on_cuda_has_pyscfs_energy(only_dfj):
    plain = scf.UHF(water(charge=1, spin=1))
    mf = screening.accelerate(plain, device="cuda").density_fit(only_dfj=only_dfj)
    plain = plain.density_fit(only_dfj=only_dfj)
    assert energy(mf) == pytest.approx(energy(plain), abs=1e-10, rel=0)
    assert mf.tensors[0].device.startswith("cuda")
    assert mf.tensors[0]._blocks._tensor.is_cuda == HAS_GPU
    assert mf.MP2().kernel()[0] == pytest.approx(plain.MP2().kernel()[0], abs=1e-8)


@needs_cuda
def test_cuda_says_what_it_cannot_do(monkeypatch):
    with pytest.raises(NotImplementedError, match="only fitted J and K"):
        screening.accelerate(scf.RHF(water()), device="cuda").kernel()

    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "zeros", full)
    with pytest.raises(MemoryError, match='use device="cpu"'):
        tensor(place="cuda")


def test_a_device_without_float64_is_refused():
    with pytest.raises(TypeError, match="lacks the float64"):
        screening.accelerate(scf.RHF(water()).density_fit(), device="neuron-emu")
