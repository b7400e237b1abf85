"""Maurer's operator-valued large-margin pair classifier (JMLR 9, 2008)."""

from jaxml.maurer._bound import risk_bound
from jaxml.maurer._convex import certify, solve_convex
from jaxml.maurer._descent import fit, fit_pairs
from jaxml.maurer._objective import init, objective, step
from jaxml.maurer._problem import MaurerFit
from jaxml.maurer._search import SearchedFit, Trial, search
from jaxml.maurer._state import StreamState
from jaxml.maurer._stream import fit_stream

__all__ = [
    "MaurerFit",
    "SearchedFit",
    "StreamState",
    "Trial",
    "certify",
    "fit",
    "fit_pairs",
    "fit_stream",
    "init",
    "objective",
    "risk_bound",
    "search",
    "solve_convex",
    "step",
]
