"""The methods that RVML is compared with. Each module has `fit(x, y, key=...)`."""

from jaxml.baselines import gblmnn, kpca, lmnn, nca, scml

__all__ = ["gblmnn", "kpca", "lmnn", "nca", "scml"]
