"""Check a copy of sparsekit that was installed with no extras. `.ci/wheel` runs this."""

import subprocess
import sys
from importlib import import_module
from importlib.metadata import files
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import sparsekit as sk

installed = files("sparsekit")
folders = {file.parts[0] for file in installed} - {".."}  # The command lies in ../../../bin.
assert folders == {"sparsekit", f"sparsekit-{sk.__version__}.dist-info"}, folders
assert "sparsekit/py.typed" in map(str, installed)
assert Path(sk.__file__).is_relative_to(sys.prefix), sk.__file__

line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(200, 200))
S = sp.kronsum(line, line)
A, b = sk.from_scipy(S), np.ones(S.shape[0])
result = sk.solve(A, b)
assert np.linalg.norm(b - S @ result.x) <= 1e-8 * np.linalg.norm(b)

sk.save("matrix.h5", A)
subprocess.run([Path(sys.executable).with_name("sparsekit"), "solve", "matrix.h5"], check=True)

for package, use in [
    ("torch", A.to_torch),
    ("torch", lambda: A.to("cuda")),
    ("torch", lambda: import_module("sparsekit.attention")),
    ("torch", lambda: import_module("sparsekit.distributed")),
    ("torch", lambda: import_module("sparsekit.nn")),
    ("matplotlib", result.plot),
    ("ml_dtypes", lambda: A.to("neuron-emu", dtype="float32")),
    ("pyscf", lambda: sk.screening.accelerate(None)),
]:
    remedy = ""
    try:
        use()
    except ImportError as error:
        remedy = str(error)
    assert "pip install" in remedy.partition("\n")[0], f"without {package}: {remedy!r}"
    assert package in remedy, f"without {package}: {remedy!r}"
print("The installed wheel works, and each missing extra names its remedy.")
