"""`sddmm`: a product of two dense matrices, computed only where a sparse one has entries."""

from typing import Any

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import Array, with_data
from sparsekit.kernels.optional import TensorBackend

from .arguments import checked_matrix
from .arrangement import arrange, own_layout
from .convert import from_scipy
from .dense import as_array, check_dense
from .extras import is_tensor
from .multiply import native_array, product_dtype
from .operator import Operator
from .storage import Values


def sddmm(pattern: Any, left: Any, right: Any) -> Any:
    """Return ``left @ right.T`` at the stored positions of `pattern`, without forming the rest.

    Parameters
    ----------
    pattern : sparse matrix, Operator or torch sparse tensor
        Of shape (m, n). Its values play no part: explicit zeros are positions like any other, and
        a position that is stored twice gets its value twice.
    left, right : array_like or tensor
        Of shapes (m, k) and (n, k). Tensors may have leading batch dimensions, which broadcast, and
        may require gradients. Complex values are not conjugated.

    Returns
    -------
    sparse matrix or Operator
        For arrays, a new matrix in the format of `pattern`, or an Operator if that is one. For
        tensors, an Operator whose ``values`` is a tensor in the order of ``pattern.data``.

    Examples
    --------
    >>> import sparsekit as sk
    >>> pattern = sk.from_dense([[1, 0], [1, 1]])
    >>> sk.sddmm(pattern, [[1.0], [2.0]], [[3.0], [4.0]]).toarray()
    array([[3., 0.],
           [6., 8.]])
    """
    if is_tensor(left) or is_tensor(right):
        return _of_tensors(pattern, left, right)
    if isinstance(pattern, Operator):
        return _on_device(pattern, left, right)
    matrix, left, right = checked_matrix(pattern), as_array("left", left), as_array("right", right)
    _check_shapes(matrix.shape, left, right, batched=False)
    dtype = product_dtype(left.dtype, right.dtype)
    arrangement = arrange(matrix, "auto", None)
    factors = (factor.astype(dtype, copy=False)[None] for factor in (left, right))
    cpu = get_backend("cpu").require(TensorBackend)
    samples = cpu.pattern_of(arrangement.matrix).sample(*factors)[0]
    if arrangement.slots is not None:
        samples = samples[arrangement.slots]
    return from_scipy(with_data(matrix, samples.reshape(matrix.data.shape), copy=True))


def _on_device(op: Operator, left: object, right: object) -> Operator:
    backend, storage = op._backend, op._oriented()
    left, right = (
        backend.to_host(native_array(backend, name, factor))
        for name, factor in (("left", left), ("right", right))
    )
    _check_shapes(op.shape, left, right, batched=False)
    dtype = product_dtype(product_dtype(left.dtype, right.dtype), np.dtype(np.float32))
    factors = (
        backend.to_device(factor.astype(dtype, copy=False)[None]) for factor in (left, right)
    )
    samples = backend.to_host(storage.pattern.sample(*factors))[0]
    samples = samples if storage.slots is None else samples[storage.host_slots()]
    return op._of(Values(storage.with_values(samples.reshape(storage.values_shape))))


def _of_tensors(pattern: Any, left: Any, right: Any) -> Operator:
    from .._torch import products, sparse_tensors

    for name, factor in ("left", left), ("right", right):
        if not is_tensor(factor):
            raise TypeError(
                f"{name} is a {type(factor).__name__} and the other factor is a tensor; expected "
                f"two of a kind. Use torch.as_tensor({name})"
            )
        check_dense(name, factor)
    batch = tuple(pattern.shape[:-2]) if is_tensor(pattern) else ()
    if is_tensor(pattern):
        pattern = sparse_tensors.pattern_of(pattern)
    elif not isinstance(pattern, Operator):
        matrix = checked_matrix(pattern)
        blank = with_data(matrix, np.zeros(matrix.data.shape, np.float32))
        pattern = Operator(blank, left.device, layout=own_layout(blank))
    _check_shapes(pattern.shape, left, right, batched=True)
    samples = products.sample(pattern._values.storage, pattern._transposed, left, right, batch)
    sampled: Operator = pattern.with_values(samples)
    return sampled


def _check_shapes(shape: tuple[int, int], left: Array, right: Array, batched: bool) -> None:
    ranks_fit = min(left.ndim, right.ndim) >= 2 and (batched or left.ndim == right.ndim == 2)
    if not ranks_fit or (left.shape[-2], *right.shape[-2:]) != (*shape, left.shape[-1]):
        raise ValueError(
            f"dimension mismatch: pattern has shape {shape}, left {tuple(left.shape)} and right "
            f"{tuple(right.shape)}; expected left of shape ({shape[0]}, k) and right of shape "
            f"({shape[1]}, k). Only tensors may have batch dimensions"
        )
