"""`accelerate`: a PySCF mean-field object that works from screened integrals."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sparsekit._core.extras import require
from sparsekit.kernels import get_backend

from ._arguments import budget_in_bytes, non_negative
from ._store.store import Store


def accelerate(
    mf: Any,
    threshold: float | None = None,
    *,
    max_memory: float | None = None,
    stores: Store | Iterable[Store] | Mapping[float, Store] = (),
    progress: bool | None = None,
    device: object = "cpu",
) -> Any:
    """Return a copy of a PySCF mean-field object that builds J and K from screened integrals.

    They are evaluated at first use, once for each range of the operator, and again whenever the
    geometry or the basis has changed. Density fitting, applied before or afterwards, is screened
    too, and so is the gradient of an exact calculation. The result has `stores`, `tensors`,
    `energy_error_bound()` and `undo_screening()`.

    Parameters
    ----------
    mf : pyscf.scf.hf.SCF
        Restricted, unrestricted or generalised Hartree-Fock or Kohn-Sham, for a molecule.
    threshold : float, optional
        The largest error of an integral, in hartree. By default 1e-10, and lower in proportion
        where `mf` asks for tighter tolerances than PySCF's defaults, or its basis is nearly
        dependent.
    max_memory : float, optional
        MB for all the integrals and their work space. By default they take most of what the
        process has left of ``mf.max_memory``. Exact integrals that do not fit are recomputed in
        each iteration, and fitted ones are read from a temporary file.
    stores : Store, list of Store or the `stores` of another object, optional
        Integrals that are already built or loaded, for this molecule. Without `threshold`, one
        that is looser than the default for `mf` is evaluated anew.
    progress : bool, optional
        Whether a bar shows the build. By default a terminal gets one, unless ``mf.verbose`` is 0.
    device : str
        "cpu", or "cuda" to keep a fitted tensor on a GPU and build J and K there, in float64.

    Returns
    -------
    pyscf.scf.hf.SCF
        An object of a subclass of ``type(mf)``. `mf` itself is left as it was.

    Raises
    ------
    NotImplementedError
        For periodic cells, spinor methods, and integrals or a ``get_jk`` of the caller's own.
    ValueError
        If one of `stores` belongs to another molecule, or has a looser threshold.

    Examples
    --------
    >>> from pyscf import gto, scf
    >>> from sparsekit import screening
    >>> mol = gto.M(atom="H 0 0 0; H 0 0 0.74", basis="sto-3g", verbose=0)
    >>> print(f"{screening.accelerate(scf.RHF(mol)).kernel():.6f}")
    -1.116759
    """
    require("pyscf")
    from ._pyscf.cache import Cache, Settings
    from ._pyscf.refusals import check_served
    from ._pyscf.scf import screened

    check_served(mf)
    threshold = None if threshold is None else non_negative("threshold", threshold)
    cache = Cache(Settings(threshold, budget_in_bytes(max_memory), progress, _name_of(device)))
    if isinstance(stores, Mapping):
        stores = stores.values()
    for store in stores if isinstance(stores, Iterable) else [stores]:
        cache.adopt(store, mf.mol)
    return screened(mf, cache)


def _name_of(device: object) -> str:
    backend = get_backend(device)
    if backend.working_dtype(np.dtype(np.float64)) != np.float64:
        raise TypeError(
            f"device is {device!r}, which lacks the float64 that an SCF needs; use 'cpu' or 'cuda'"
        )
    return backend.name
