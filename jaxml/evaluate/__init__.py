"""Scores for any embedding. All work in blocks, with no n × n array.

Every score can be traced, as under `jax.jit` or `jax.vmap`, and then gives JAX scalars in place of Python's numbers.
Traced values cannot raise an error, so input that would be refused, such as a NaN embedding, scores NaN.
Scores are piecewise constant in the embeddings, so their derivative is 0. Distances and thresholds have their own.
"""

from jaxml.evaluate._few_shot import FewShot, few_shot_accuracy
from jaxml.evaluate._knn import knn_accuracy, knn_predict, knn_search, one_shot_error
from jaxml.evaluate._ranking import ranking_scores
from jaxml.evaluate._results import Ranking, Retrieval
from jaxml.evaluate._retrieval import retrieval_scores
from jaxml.evaluate._verification import RocCurve, calibrate_threshold, equal_error_rate, pair_auc, pair_risk, roc_curve

__all__ = [
    "FewShot",
    "Ranking",
    "Retrieval",
    "RocCurve",
    "calibrate_threshold",
    "equal_error_rate",
    "few_shot_accuracy",
    "knn_accuracy",
    "knn_predict",
    "knn_search",
    "one_shot_error",
    "pair_auc",
    "pair_risk",
    "ranking_scores",
    "retrieval_scores",
    "roc_curve",
]
