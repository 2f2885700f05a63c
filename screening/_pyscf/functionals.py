"""How much exact exchange a mean-field object has, and of which range."""

from typing import Any, NamedTuple


class Exchange(NamedTuple):
    """Exact exchange is `short_range` of that of erfc(ω r) / r, and `long_range` of the rest."""

    omega: float
    long_range: float
    short_range: float

    @classmethod
    def of(cls, mf: Any) -> "Exchange":
        if not mf.istype("KohnShamDFT"):
            return cls(0.0, 1.0, 1.0)
        if not mf._numint.is_hybrid_xc(mf.xc):
            return cls(0.0, 0.0, 0.0)
        return cls(*map(float, mf._numint.rsh_and_hybrid_coeff(mf.xc, mf.mol.spin)))

    def in_gradient(self) -> dict[float | None, float]:
        """The share of K for each omega, as PySCF's gradients split it. None is the molecule's."""
        terms: dict[float | None, float] = {None: self.short_range}
        return terms | ({self.omega: self.long_range - self.short_range} if self.omega else {})

    def in_scf(self) -> dict[float | None, float]:
        """The same for PySCF's SCF, which does with one K where it can."""
        if self.omega and not self.long_range:
            return {None: 0.0, -self.omega: self.short_range}
        return self.in_gradient()
