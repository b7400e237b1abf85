"""The other learners of the field. Each module has `fit(x, y, key=...)`."""

from jaxml.baselines import gblmnn, itml, kpca, lfda, lmnn, lsml, mlkr, mmc, nca, rca, scml, sdml

__all__ = ["gblmnn", "itml", "kpca", "lfda", "lmnn", "lsml", "mlkr", "mmc", "nca", "rca", "scml", "sdml"]
