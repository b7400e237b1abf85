"""Regressive Virtual Metric Learning (Perrot and Habrard, NIPS 2015)."""

from jaxml.rvml._bounds import consistency_bound, pair_bound
from jaxml.rvml._classifier import Classifier, classifier
from jaxml.rvml._cross_validation import CrossValidatedFit, cross_validate
from jaxml.rvml._descent import init, objective, step
from jaxml.rvml._fit import fit
from jaxml.rvml._leave_one_out import leave_one_out
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._search import SearchedFit, Trial, search
from jaxml.rvml._solve import solve
from jaxml.rvml._statistics import Statistics
from jaxml.rvml._stream import fit_stream

__all__ = [
    "Classifier",
    "CrossValidatedFit",
    "RVMLFit",
    "SearchedFit",
    "Statistics",
    "Trial",
    "classifier",
    "consistency_bound",
    "cross_validate",
    "fit",
    "fit_stream",
    "init",
    "leave_one_out",
    "objective",
    "pair_bound",
    "search",
    "solve",
    "step",
]
