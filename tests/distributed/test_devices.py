"""Ranks that iterate on a device, talking through the host or by the device's own collectives."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsekit as sk
from sparsekit import distributed
from sparsekit.distributed import _backend, init
from sparsekit.kernels import get_backend
from tests.distributed.jobs import Job
from tests.distributed.on_ranks import agreed, as_if_on_several_machines, solve, spread
from tests.helpers import DEVICES, HAS_GPU, assert_product, double, draw, laplacian

S = (laplacian(4, 6) + 6 * sp.eye_array(24)).tocsr()
# Interpreted CUDA takes the direct path, with gloo for NCCL. Ranks that share a real GPU cannot.
JOBS = [(2, device, "gloo") for device in DEVICES if device != "cpu"] + [
    (1, "cuda", "nccl")
] * HAS_GPU


@pytest.fixture(scope="module", params=JOBS, ids=lambda job: "-".join(map(str, job)))
def job(request, tmp_path_factory):
    size, device, transport = request.param
    with Job(size, tmp_path_factory.mktemp("ranks"), device, transport=transport) as job:
        job.device, job.is_direct = device, device == "cuda" and (size == 1 or not HAS_GPU)
        job.run(as_if_on_several_machines)
        yield job


def is_direct():
    return init().device_group is not None


def test_trainium_talks_directly_only_in_groups_that_have_an_uneven_all_to_all():
    backend = get_backend("neuron-emu")
    groups = [SimpleNamespace(size=n, backend=backend, device_group=object()) for n in range(1, 70)]
    direct = [
        g.size
        for g in groups
        if isinstance(_backend.distributed_backend(g, backend), _backend._DeviceDirect)
    ]
    assert direct == [4, 8, 16, 32, 64]


def test_the_intended_path_is_taken(job):
    assert job.run(is_direct) == [job.is_direct] * job.size


@pytest.mark.parametrize(
    ("method", "preconditioner", "columns"),
    [
        ("cg", "jacobi", (2,)),
        ("gmres", None, ()),
        ("bicgstab", "block_jacobi", ()),
        ("minres", None, ()),
    ],
)
def test_a_method_takes_the_steps_that_it_does_on_one_cpu(
    job, rng, method, preconditioner, columns
):
    b = double(draw(rng, (24, *columns), DEVICES[job.device][-1]))
    steps = 50 if HAS_GPU and job.device == "cuda" else 3
    options = {"method": method, "preconditioner": preconditioner, "maxiter": steps, "check": False}
    result, x = agreed(job.run(solve, S, b, **options), S, b)
    alone = sk.solve(S, b, **options)
    np.testing.assert_allclose(x, alone.x, atol=1e-6)
    np.testing.assert_equal(result.converged, alone.converged)
    assert result.attempts[0].device == f"{job.device}:0"


@pytest.mark.parametrize("preconditioner", ["jacobi", "amg"])
def test_double_precision_is_reached_even_if_a_rank_has_no_rows(job, rng, preconditioner):
    b, cuts = draw(rng, 24), (0, 24, 24)
    assert agreed(job.run(solve, S, b, cuts, preconditioner=preconditioner), S, b)[0].converged


def one_step_with_multigrid(b):
    A = spread(laplacian(10, 12))
    options = {"preconditioner": (M := distributed.Multigrid(A)), "maxiter": 1, "check": False}
    return distributed.solve(A, b[A.rows], method="cg", **options).x, M @ b[A.rows]


def test_a_cycle_with_a_gathered_level_is_that_of_the_hosts(job, rng):
    b = draw(rng, 120)
    x, z = map(np.concatenate, zip(*job.run(one_step_with_multigrid, b), strict=True))
    np.testing.assert_allclose(x, b @ z / (z @ laplacian(10, 12) @ z) * z, atol=1e-4)


def multiply_on_the_device(x):
    A = spread(1e200 * S)
    own = torch.from_numpy(x[A.rows]).to("cuda" if HAS_GPU else "cpu")
    product = A @ own
    assert product.device == own.device
    return product.numpy(force=True)


def test_a_product_stays_where_its_operand_lies(job, rng):
    x = draw(rng, (24, 3))
    assert_product(np.concatenate(job.run(multiply_on_the_device, x)), 1e200 * S, x)
