"""SciPy's own installed tests, run with our classes and solvers in the place of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.sparse

from tests.helpers import ROOT

SPARSE = Path(scipy.sparse.__file__).parent
BASE, ISOLVE = SPARSE / "tests" / "test_base.py", SPARSE / "linalg" / "_isolve" / "tests"
# The classes for SciPy's legacy matrices and for DIA, DOK and LIL test nothing of ours.
SUITES = {
    name: ([f"{BASE}::Test{name}", f"{BASE}::Test{name}NonCanonical"], 140)
    for name in ("CSR", "CSC", "COO", "BSR")
}
SUITES["iterative"] = [ISOLVE / "test_iterative.py", ISOLVE / "test_minres.py"], 507
# `sum` is SciPy's own code, and its longest test takes as long as all the others together.
CHOSEN = "not test_sum or test_sum_"


@pytest.mark.parametrize(("targets", "least"), SUITES.values(), ids=SUITES)
def test_scipy_passes_with_ours(targets, least, tmp_path):
    (tmp_path / "pytest.ini").touch()
    options = ["-c", tmp_path / "pytest.ini", "-p", "tests.scipy_plugin", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *options, "-k", CHOSEN, *targets],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= least
    assert int(re.search(r"sparsekit was called (\d+) times", done.stdout)[1]) >= 7
