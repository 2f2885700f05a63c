"""Bounds, plans and error bounds, against brute force."""

import numpy as np
import pytest

from sparsekit import screening
from tests.helpers import run_python
from tests.screening.molecules import (
    KINDS,
    exact_jk,
    integrals,
    largest_by_shell,
    molecule,
    surviving,
    symmetric,
)


@pytest.mark.parametrize("omega", [None, 0.3, -0.3, 0.02, -5.0])
@pytest.mark.parametrize("kind", KINDS)
def test_no_integral_exceeds_its_bound(kind, omega):
    mol, eri = molecule(kind), integrals(kind, omega)
    Q = screening.schwarz_bounds(mol, omega=omega)
    excess = largest_by_shell(eri, mol.ao_loc) - np.multiply.outer(Q, Q) * (1 + 1e-7)
    assert excess.max() <= 1e-15
    diagonal = largest_by_shell(np.einsum("abab->ab", eri), mol.ao_loc)
    np.testing.assert_allclose(Q**2, diagonal, rtol=1e-9, atol=1e-50 if omega is None else 1e-13)


def test_bounds_from_an_array_are_those_from_the_molecule():
    mol, diagonal = molecule(), np.einsum("abab->ab", integrals())
    sizes = np.diff(mol.ao_loc)
    Q = screening.schwarz_bounds(diagonal, shell_sizes=sizes)
    np.testing.assert_allclose(Q, screening.schwarz_bounds(mol), rtol=1e-12, atol=1e-25)
    from_array, from_molecule = screening.plan(Q, shell_sizes=sizes), screening.plan(mol)
    assert from_array.n_quartets == from_molecule.n_quartets
    assert from_array.nbytes == from_molecule.nbytes


@pytest.mark.parametrize("threshold", [0, 1e-10, 1e-4, 1e3])
def test_exactly_the_quartets_above_the_threshold_are_listed_once(threshold):
    mol = molecule()
    plan = screening.plan(mol, threshold)
    counts = surviving(plan)
    np.testing.assert_array_equal(counts, np.multiply.outer(plan.bounds, plan.bounds) > threshold)
    dropped = largest_by_shell(integrals(), mol.ao_loc)[counts == 0]
    assert dropped.max(initial=0) <= max(threshold, 1e-25)
    assert plan.n_quartets == sum(map(len, plan.quartets(777)))
    assert all(0 < len(chunk) <= 777 for chunk in plan.quartets(777))


def test_a_pair_far_below_the_root_of_the_threshold_is_kept():
    plan = screening.plan([[1.0, 1e-9], [1e-9, 1e-11]], 1e-10)
    assert plan.pairs.tolist() == [[0, 0], [1, 0]]
    assert (plan.n_quartets, plan.n_unscreened) == (2, 6)


def test_ties_are_decided_by_the_product(rng):
    Q = 10.0 ** -rng.integers(0, 9, (9, 9))
    Q = np.maximum(Q, Q.T)
    for threshold in 1e-5, 1e-7, 1e-10:
        expected = np.multiply.outer(Q, Q) > threshold
        np.testing.assert_array_equal(surviving(screening.plan(Q, threshold)), expected)


def test_counting_does_not_visit_the_quartets():
    distance = np.subtract.outer(np.arange(1500), np.arange(1500))
    plan = screening.plan(np.exp(-np.abs(distance) / 10), 1e-10)
    # With pairs at distances s and t, the bound is above the threshold while s + t <= 230.
    sizes = 1500 - np.arange(231)
    ordered = sum(int(sizes[s]) * int(sizes[: 231 - s].sum()) for s in range(231))
    assert plan.n_quartets == (ordered + int(sizes[:116].sum())) // 2 > 1e10


def test_a_weighted_plan_is_sized_and_shown_without_visiting_the_quartets(monkeypatch):
    monkeypatch.delattr("sparsekit.screening._kernels.integrals.select")
    Q = np.exp(-np.abs(np.subtract.outer(np.arange(1000), np.arange(1000))) / 10)
    plan, plain = screening.plan(Q, 1e-10, density=Q / 100), screening.plan(Q, 1e-8)
    assert plan.n_candidates == plain.n_quartets > 1e9
    assert 4 * plan.n_candidates < plan.nbytes < 8 * plan.n_candidates
    assert f"at most {plain.n_quartets:,} of" in repr(plan)


def test_weighted_quartets_are_counted_exactly_even_at_ties(rng):
    Q, D = 10.0 ** -rng.integers(0, 9, (2, 50, 50))
    Q, D = np.minimum(Q, Q.T), D**2
    plan = screening.plan(Q, 1e-9, density=D)
    (i, j), D = np.tril_indices(50), np.maximum(D, D.T)
    met = [D[np.ix_(bra, ket)] for bra in (i, j) for ket in (i, j)]
    weights = np.max([np.maximum.outer(D[i, j], D[i, j]), *met], axis=0)
    expected = np.tril(np.outer(Q[i, j], Q[i, j]) * weights > 1e-9).sum()
    assert plan.n_quartets == expected == sum(map(len, plan.quartets()))
    assert expected < plan.n_candidates


@pytest.mark.parametrize("scale", [1e-4, 30.0])
def test_density_weighting_drops_no_significant_term_of_j_or_k(rng, scale):
    mol, threshold = molecule(), 1e-7
    shape = (2, mol.nao, mol.nao)
    dms = scale * 1j * 10 ** rng.uniform(-9, 0, shape) * (rng.random(shape) < 0.05)
    plan = screening.plan(mol, threshold, density=dms)
    dropped, D = surviving(plan) == 0, largest_by_shell(np.abs(dms).max(0), mol.ao_loc)
    sizes = largest_by_shell(integrals(), mol.ao_loc) * dropped
    assert np.einsum("ijkl,ji->ijkl", sizes, D).max() <= threshold
    assert np.einsum("ijkl,jk->ijkl", sizes, D).max() <= threshold
    assert plan.n_quartets == sum(map(len, plan.quartets(500)))
    assert plan.n_quartets < 0.9 * screening.plan(mol, threshold).n_quartets


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("threshold", [1e-3, 1e-7])
def test_the_error_bound_holds_and_is_of_use(rng, threshold, weighted):
    mol, eri = molecule(), integrals()
    dm = rng.standard_normal((mol.nao, mol.nao)) * 10 ** rng.uniform(-4, 0, (mol.nao, mol.nao))
    plan = screening.plan(mol, threshold, density=dm / 50 if weighted else None)
    shell = np.repeat(np.arange(mol.nbas), np.diff(mol.ao_loc))
    J, K = exact_jk(eri * (surviving(plan) == 0)[np.ix_(*[shell] * 4)], dm)
    error = max(np.abs(J).max(), np.abs(K).max())
    assert error <= plan.error_bound(dm) <= 1000 * error
    assert abs(np.trace(dm @ (J / 2 - K / 4))) <= plan.energy_error_bound(dm)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_error_bound_is_nearly_attained_by_integrals_that_attain_their_bounds(rng, weighted):
    Q = 10 ** symmetric(rng, 12).clip(-2, 2) / 100
    eri = np.multiply.outer(Q, Q)
    for dm in rng.random((12, 12)), np.eye(12)[[3]].T * np.eye(12)[7]:
        plan = screening.plan(Q, 1e-4, density=rng.random((12, 12)) ** 8 if weighted else None)
        error = exact_jk(eri * (surviving(plan) == 0), dm).max()
        assert error <= plan.error_bound(dm) <= 5 * error


def test_the_energy_bound_of_two_spins_covers_their_unrestricted_energy(rng):
    Q = 10 ** symmetric(rng, 12).clip(-2, 2) / 100
    plan, dms = screening.plan(Q, 1e-4), np.array([np.eye(12), -0.9 * np.eye(12)])
    J, K = exact_jk(np.multiply.outer(Q, Q) * (surviving(plan) == 0), dms)
    error = abs(np.vdot(dms.sum(0), J.sum(0)) - np.vdot(dms, K)) / 2
    assert error <= plan.energy_error_bound(dms) <= 5 * error


def test_a_plan_is_a_snapshot(rng):
    mol = molecule()
    plan, dm = screening.plan(mol), symmetric(rng, mol.nao)
    mol.set_geom_(mol.atom_coords() * 1.1, unit="bohr")
    store = plan.build()
    np.testing.assert_allclose(store.get_jk(dm), exact_jk(integrals(), dm), atol=1e-8, rtol=0)
    assert store.matches(molecule())
    assert not store.matches(mol)


def one_shell(angular):
    return molecule("one function", basis=[[angular, [1.0, 1.0]]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: screening.plan(np.eye(2), -1), ValueError, "threshold is -1"),
        (lambda: screening.plan(np.eye(2), np.nan), ValueError, "threshold is nan"),
        (lambda: screening.plan(np.eye(2), "1e-10"), TypeError, "threshold is '1e-10'"),
        (lambda: screening.plan(np.ones((2, 3))), ValueError, "square"),
        (lambda: screening.plan(np.tril(np.ones((2, 2)))), ValueError, "not symmetric"),
        (lambda: screening.plan(-np.eye(2)), ValueError, "holds -1"),
        (lambda: screening.plan([[np.nan]]), ValueError, r"source\[0, 0\] is nan"),
        (lambda: screening.plan(np.eye(2), density=np.eye(3)), ValueError, "density has shape"),
        (lambda: screening.plan(np.eye(2), shell_sizes=[1]), ValueError, "1 entries"),
        (lambda: screening.plan(np.eye(2), shell_sizes=[1, 0]), ValueError, "positive integer"),
        (lambda: screening.plan(np.eye(2), omega=0.3), ValueError, "omega is given"),
        (lambda: screening.plan(molecule(), omega=np.inf), ValueError, "omega is inf"),
        (lambda: screening.plan(one_shell(12), omega=-0.3), ValueError, "momentum 12.* up to 11"),
        (lambda: screening.plan(molecule(), shell_sizes=[1]), ValueError, "has its own"),
        (lambda: screening.plan(type(molecule())()), ValueError, r"mol.build\(\)"),
        (lambda: screening.plan(np.eye(2)).build(), ValueError, "from a molecule"),
        (lambda: screening.plan(np.eye(2)).quartets(0), ValueError, "chunk_size is 0"),
        (lambda: screening.plan(molecule()).build(-5), ValueError, "max_memory is -5"),
        (lambda: screening.schwarz_bounds([[1, -1], [-1, 1]]), ValueError, "never negative"),
        (lambda: screening.schwarz_bounds(np.eye(3), shell_sizes=[2]), ValueError, "add up to 2"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_arrays_need_no_pyscf():
    printed = run_python(
        """
        import sys; sys.modules["pyscf"] = None
        from sparsekit import screening
        print(screening.plan(screening.schwarz_bounds([[4.0, 0], [0, 1]])).n_quartets)
        try:
            screening.accelerate(None)
        except ModuleNotFoundError as error:
            print(error)
        """
    )
    assert printed == "3\nthis needs pyscf, which is not installed: pip install pyscf\n"


def test_a_calculation_in_place_of_its_molecule_names_the_remedy():
    mol = molecule(next(iter(KINDS)))
    for use in (
        screening.plan,
        lambda mf: screening.plan(mf, omega=0.3),
        screening.schwarz_bounds,
        lambda mf: screening.load("absent.h5", mf),
        screening.plan(mol).build().matches,
    ):
        with pytest.raises(TypeError, match=r"mf\.mol"):
            use(mol.RHF())
