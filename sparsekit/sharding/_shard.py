"""`shard`: checks the arguments, and hands a matrix or a mask to its sharded form."""

import sys
from numbers import Integral
from typing import Any

from sparsekit.kernels.arrays import DType

from .._core.arguments import checked_matrix, value_type
from .._core.arrangement import arrange
from ._choice import candidates, open_devices, worthwhile
from ._matrix import Sharding
from ._operator import ShardedOperator


def shard(
    A: Any,
    devices: Any,
    policy: str = "row_wise",
    *,
    dtype: DType = None,
    layout: str = "auto",
    blocksize: int | tuple[int, int] | None = None,
    among: Any = None,
    columns: int = 1,
    resident: bool = False,
) -> Any:
    """Split a matrix, or an attention mask, over devices, with about equal work for each.

    Parameters
    ----------
    A : sparse matrix or BlockMask
    devices : list of str, or str
        Devices of one kind, which may repeat and may outnumber the rows. A kind alone, such as
        ``"cuda"``, means all of that kind. ``"auto"`` takes only as many as an estimate says will
        pay for their launches and transfers, which is often one; it is for matrices only.
    policy : {"row_wise", "column_wise", "head_wise"}
        What to deal out. By columns, the shards' results are summed. A mask goes by block rows of
        queries or by heads.
    dtype, layout, blocksize
        As for ``A.to(device)``.
    among : list of str, or str, optional
        For ``"auto"``: the devices that it may take, by default the machine's accelerators.
    columns : int
        For ``"auto"``: how many columns the dense operands will have.
    resident : bool
        For ``"auto"``: whether operands and results will stay on the devices between products.

    Returns
    -------
    ShardedOperator or ShardedMask
        It goes wherever an `Operator`, or a `BlockMask`, does.

    Raises
    ------
    ValueError
        If the devices are of several kinds, or the policy or an option does not suit `A`.

    Examples
    --------
    >>> import numpy as np, sparsekit as sk
    >>> A = sk.from_dense(np.tri(4, dtype=np.float32))
    >>> S = sk.shard(A, ["neuron-emu:0", "neuron-emu:1"])
    >>> S @ np.ones(4, np.float32), [shard.nnz for shard in S.shards]
    (array([1., 2., 3., 4.], dtype=float32), [5, 5])
    """
    is_auto = isinstance(devices, str) and devices == "auto"
    if not is_auto and (among is not None or columns != 1 or resident):
        raise ValueError("among, columns and resident guide devices='auto'; leave them out")
    # Importing attention would load torch, and there can be no mask until it has been imported.
    is_mask = isinstance(A, getattr(sys.modules.get("sparsekit.attention"), "BlockMask", ()))
    policies = "row_wise", "head_wise" if is_mask else "column_wise"
    if policy not in policies:
        kind = "mask" if is_mask else "matrix"
        raise ValueError(f"policy is {policy!r}; for a {kind}, expected one of {policies}")
    if is_mask:
        from ._mask import ShardedMask

        if is_auto or dtype is not None or layout != "auto" or blocksize is not None:
            raise ValueError("a mask takes a list or a kind of devices, and a policy; nothing else")
        return ShardedMask(A, open_devices("devices", devices), policy)

    axis = policies.index(policy)
    if is_auto:
        if not isinstance(columns, Integral) or columns < 1:
            raise ValueError(f"columns is {columns!r}; expected a whole number, 1 or more")
        matrix = arrange(checked_matrix(A), layout, blocksize).matrix
        itemsize = (value_type(dtype, matrix.dtype) or matrix.dtype).itemsize
        backends = worthwhile(candidates(among), matrix, axis, itemsize, int(columns), resident)
    else:
        backends = open_devices("devices", devices)
    return ShardedOperator(
        A, Sharding(backends, axis), dtype=dtype, layout=layout, blocksize=blocksize
    )
