"""The examples that join several parts. Those of one part are tested beside it."""

import re
import runpy

import numpy as np
import torch
from pyscf import scf

from tests.helpers import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_demo_prints_true_residuals_beside_scipys(capsys, tmp_path):
    example("demo")["main"](40, tmp_path / "demo.png")
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    output = capsys.readouterr().out
    residuals = dict(re.findall(r"^(\S.*?) +[\d.]+ s +true residual (\S+)$", output, re.MULTILINE))
    assert {name.partition(",")[0] for name in residuals} == {"SciPy", "sparsekit"}
    assert all(float(residual) <= 1e-8 for residual in residuals.values())


def test_the_plate_cools_as_the_exact_solution_does():
    u = example("heat_steps")["main"](61)
    wave = np.sin(np.linspace(0, np.pi, 61)[1:-1])
    exact = np.exp(-2 * np.pi**2 * 0.05) * np.outer(wave, wave)
    np.testing.assert_allclose(u, exact.ravel(), atol=6e-4)


def test_the_scan_has_pyscfs_energies():
    scan = example("bond_scan")
    expected = [scf.RHF(scan["water"](length)).kernel() for length in scan["LENGTHS"]]
    np.testing.assert_allclose(scan["main"](), expected, rtol=0, atol=1e-8)


def test_the_fit_finds_the_conductivities():
    fitted, truth = example("fit_conductivity")["main"]()
    torch.testing.assert_close(fitted, truth, rtol=1e-4, atol=0)


def test_the_cantilever_rings_as_beam_theory_says(tmp_path):
    beam = example("vibration_modes")
    hertz = beam["main"](tmp_path / "modes.png", layers=2)
    sound = (beam["YOUNG"] / beam["DENSITY"]) ** 0.5 / beam["LENGTH"]
    bending = 1.8751**2 / (2 * np.pi) * sound * beam["DEPTH"] / beam["LENGTH"] / 12**0.5
    np.testing.assert_allclose(hertz[[0, 3]], [bending, sound / 4], rtol=0.01)
    assert (tmp_path / "modes.png").stat().st_size > 10_000
