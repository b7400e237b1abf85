"""Regressive Virtual Metric Learning (Perrot and Habrard, NIPS 2015)."""

from jaxml.rvml._bounds import consistency_bound, pair_bound
from jaxml.rvml._cross_validation import cross_validate
from jaxml.rvml._descent import init, objective, step
from jaxml.rvml._fit import fit
from jaxml.rvml._search import search
from jaxml.rvml._solve import solve
from jaxml.rvml._statistics import Statistics
from jaxml.rvml._stream import fit_stream

__all__ = [
    "Statistics",
    "consistency_bound",
    "cross_validate",
    "fit",
    "fit_stream",
    "init",
    "objective",
    "pair_bound",
    "search",
    "solve",
    "step",
]
