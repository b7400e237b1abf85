"""The papers' data sets, and rendered characters that need no download."""

from jaxml.datasets._glyphs import glyphs
from jaxml.datasets._load import load

__all__ = ["glyphs", "load"]
