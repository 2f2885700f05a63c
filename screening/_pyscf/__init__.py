"""The bridge to PySCF: mixins for its classes, and the integrals that its objects share.

PySCF is optional, so these modules are imported only when `accelerate` is called.
"""
