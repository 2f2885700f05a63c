"""Every kernel compiles for an H100, which needs no GPU, and to the instructions that it should."""

import json

import pytest

from tests.helpers import run_python

SCRIPT = """
import json, numpy as np, scipy.sparse as sp, torch
from functools import partial
from sparsekit.kernels.cuda.indices import kernels as indices
from sparsekit.kernels.cuda.bsr import launch as blocked
from sparsekit.kernels.cuda.krylov import launch as fused
from sparsekit.kernels.cuda.launching import launch
from tests.kernels.cuda.ahead_of_time import compiling_backend
backend, compiled = compiling_backend()

long_rows = backend.pack(sp.csr_array(np.tril(np.ones((2, 400), "F"), 300)), None, "csr")
x = torch.ones(1, 400, dtype=torch.complex64)
y, scalars, basis = x[:, :2], x[0, :1].real, backend.basis(2, 1, 400, np.dtype("F"))
launch(indices.differ, 1, x.device, [torch.ones(2, dtype=torch.int32)] * 5, (), (2, 2, 2048))
long_rows.apply(x, y, y)
long_rows.pattern.sample(y[:, :, None], x[:, :, None])
backend.dot(x, x), backend.axpby(x, (2, x), (scalars, x), (1, x), norm=True)
backend.scale_rows(x, x, x, x), backend.ratio(1, scalars), backend.cg_residual(x, x, scalars, x)
backend.cg_direction(x, x, x, scalars, scalars, x)
backend.accumulate(x, basis, backend.substitute(x[:, :1, None], backend.project(basis, 1)))
square = backend.pack(sp.eye_array(400, dtype="F", format="csr"), None, "csr")
square.fuse("cg", x, x, x, 0).run(1), square.fuse_arnoldi(basis, x)._step()
next(fused.FusedCG(partial(square.pattern.apply, square._values), x, x, x, 0)._steps)
arrays = backend.algebra.put(sp.eye_array(400, dtype="F", format="csr"))
backend.algebra.diagonal(arrays), backend.algebra.multiply(arrays, arrays, arrays)

blocked._BULK_WORK = 1
matrix = sp.bsr_array(np.ones((256, 256), "f"), blocksize=(64, 64))
blocks = backend.pack(matrix, np.dtype("bfloat16"), "bsr")
dense = torch.ones(256, 4096, dtype=torch.bfloat16)
blocks.multiply(dense[:, 0])
blocks.multiply(dense), blocks.pattern.sample(dense[None], dense[None])

marks = "wgmma", "cp.async.bulk.tensor", "st.local"
sizes = "values_stride", "stride", "stored", "m", "n", "k"
print(json.dumps([
    [kernel.src.fn.__module__ + "." + kernel.name, kernel.metadata.shared]
    + [mark for mark in marks if mark in kernel.asm["ptx"]]
    + ["narrow" for name in sizes if kernel.src.signature.get(name) == "i32"]
    for kernel in compiled
]))
"""


@pytest.fixture(scope="module")
def compiled():
    return json.loads(run_python(SCRIPT, TRITON_INTERPRET="0"))


def test_every_kernel_compiles_and_fits(compiled):
    from sparsekit.kernels.cuda.algebra import kernels as algebra
    from sparsekit.kernels.cuda.bsr import kernels as bsr
    from sparsekit.kernels.cuda.csr import kernels as csr
    from sparsekit.kernels.cuda.indices import kernels as indices
    from sparsekit.kernels.cuda.krylov import kernels as krylov
    from sparsekit.kernels.cuda.krylov import resident
    from sparsekit.kernels.cuda.sddmm import kernels as sddmm
    from sparsekit.kernels.cuda.vector import kernels as vector

    kernels = {
        f"{module.__name__}.{name}"
        for module in (algebra, bsr, indices, csr, krylov, resident, sddmm, vector)
        for name, value in vars(module).items()
        if hasattr(value, "fn") and value.fn.__module__ == module.__name__
        if value.fn.__annotations__["return"] is None and not name.startswith("_")
    }
    assert {name for name, *_ in compiled} == kernels
    assert all(shared <= 227 << 10 and "st.local" not in marks for _, shared, *marks in compiled)


def test_sizes_and_strides_have_64_bits(compiled):
    assert [name for name, _, *marks in compiled if "narrow" in marks] == []


def test_blocks_use_hoppers_tensor_cores_and_copy_engine(compiled):
    stacked, repair, sample = [marks for _, _, *marks in compiled[-3:]]
    assert stacked == ["wgmma", "cp.async.bulk.tensor"]
    assert repair == sample == ["wgmma"]
