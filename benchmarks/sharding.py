"""How evenly shards are filled, what each emulated core does, and what sharding costs on a GPU."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, race, ratio
from benchmarks.matrices import power_law
from sparsekit.attention import BlockMask
from sparsekit.kernels.trainium import emulator


def run() -> None:
    balance()
    emulated_cores()
    if torch.cuda.is_available():
        gpus()


def balance() -> None:
    table = Table(
        "The heaviest of 4 shards, over a bound that no deal of whole lines can beat",
        *("input", "policy", "entries or blocks", "balanced", "equal numbers of lines"),
    )

    def add(name: str, whole: Any, policy: str, weights: Any) -> None:
        bound = max(np.ceil(weights.sum() / 4), weights.max())
        ours = max(shard.nnz for shard in sk.shard(whole, ["cpu"] * 4, policy).shards)
        naive = max(part.sum() for part in np.array_split(weights, 4))
        table.add(name, policy, f"{weights.sum():,}", f"{ours / bound:.3f}", f"{naive / bound:.3f}")

    graph = power_law(1_000_000, 3_000_000)
    order = np.argsort(-np.diff(graph.indptr))
    hubs_first = graph[order][:, order]
    for name, A in ("power-law graph", graph), ("the same, hubs first", hubs_first):
        for policy in "row_wise", "column_wise":  # It is symmetric.
            add(name, A, policy, np.diff(A.indptr))
    for length, tokens in (16384, range(128)), (4096, [0, 1500, 3000]):
        mask = BlockMask.sliding_window(length, 128) | BlockMask.global_tokens(length, tokens)
        name = f"window and {len(tokens)} global tokens of {length:,}"
        add(name, mask, "row_wise", mask.tiled.kept_per_row[0])


def emulated_cores(n: int = 16384, columns: int = 512) -> None:
    rng = np.random.default_rng(0)
    kept = sp.csr_array(rng.random((n // 128, n // 128)) < 0.5)
    blocks = rng.standard_normal((kept.nnz, 128, 128), np.float32)
    A = sp.bsr_array((blocks, kept.indices, kept.indptr), (n, n))
    B = rng.standard_normal((n, columns), np.float32)
    check = close_to(sk.from_scipy(A) @ B, 1e-5)
    table = Table(
        f"BSR on emulated logical cores: n = {n:,}, {columns} columns, half the blocks, resident",
        *("shards", "the busiest core's instructions", "its DMA bytes"),
    )
    alone = None
    for count, policy in (1, "row_wise"), (4, "row_wise"), (4, "column_wise"):
        S = sk.shard(A, sk.devices("neuron-emu")[:count], policy, layout="bsr")
        placed = S.place(B)
        with emulator.profile() as counts:
            product = S.spmm(placed)
        check(S.gather(product))
        cores = counts.by_device().values()
        most = np.max([(core.instructions, core.dma_bytes) for core in cores], axis=0)
        alone = most if alone is None else alone
        table.add(
            f"{count}, {policy}" if count > 1 else 1,
            f"{most[0]:,} ({most[0] / alone[0]:.1%})",
            f"{most[1] / 1e6:,.0f} MB ({most[1] / alone[1]:.1%})",
        )


def gpus(nodes: int = 1_000_000, columns: int = 64, rounds: int = 5) -> None:
    """With a single GPU its four shards take turns, so the table shows the cost of sharding."""
    devices = (sk.devices("cuda") * 4)[:4]
    A = power_law(nodes, 3 * nodes).astype(np.float32)
    B = np.random.default_rng(0).random((nodes, columns), np.float32)
    check, whole = close_to(A @ B, 1e-5), sk.Operator(A, devices[0])
    operand = torch.from_numpy(B).to(whole._backend.tensor_device)
    table = Table(
        f"The power-law graph times {columns} columns, in 4 shards on {len(set(devices))} GPU(s)",
        *("policy", "unsharded", "`S.spmm`, resident", "`S @ B`", "`S.spmm` vs unsharded"),
    )

    def finished(result: Any) -> Any:
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
        return result

    def compare(S: sk.ShardedOperator) -> None:
        placed = S.place(operand)
        check(S.gather(S.spmm(placed)).cpu())
        contenders = {
            "unsharded": lambda: finished(whole @ operand),
            "resident": lambda: finished(S.spmm(placed)),
            "whole": lambda: finished(S @ operand),
        }
        times = race(contenders, rounds=rounds, turn_seconds=0.02)
        speedup = ratio(times["unsharded"] / times["resident"])
        table.add(S.policy, *map(duration, times.values()), speedup)

    for policy in "row_wise", "column_wise":
        compare(sk.shard(A, devices, policy))
