"""The one input check: what users bring, turned into what the learners take.

A check on a traced value cannot raise. It returns a flag, which ends up in `converged`.
"""
