"""What every rank would spend its first seconds on. It must not touch a GPU, or start a thread."""

import importlib

import numpy as np
import scipy.sparse as sp

import sparsekit as sk

for name in "pytest", "pyamg.gallery", "sparsekit.distributed":
    importlib.import_module(name)

_line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(40, 40))
sk.solve(sp.kronsum(_line, _line, "csr"), np.ones(1600), preconditioner="amg")
