"""The examples that join several parts. Those of one part are tested beside it."""

import re
import runpy

import numpy as np
import torch
from pyscf import scf

import sparsekit as sk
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


def test_the_scan_has_pyscfs_energies():
    scan = example("bond_scan")
    expected = [scf.RHF(scan["water"](length)).kernel() for length in scan["LENGTHS"]]
    np.testing.assert_allclose(scan["main"](), expected, rtol=0, atol=1e-8)


def test_the_fit_finds_the_conductivities():
    fitted, truth = example("fit_conductivity")["main"]()
    torch.testing.assert_close(fitted, truth, rtol=1e-4, atol=0)


def test_the_pipeline_keeps_its_result_if_only_the_counts_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = example("file_pipeline")
    script["simulate"]("counts.h5ad", cells=100, genes=1000)
    script["main"](["counts.h5ad"])
    cells = (sk.load("counts.h5ad").count_nonzero(axis=1) >= 200).sum()
    assert sk.load("pca.h5ad", "obsm/X_pca").shape == (cells, 50)
