"""Scores for any embedding. All work in blocks, with no n × n array."""

from jaxml.evaluate._few_shot import FewShot, few_shot_accuracy
from jaxml.evaluate._knn import knn_accuracy, knn_predict, knn_search, one_shot_error
from jaxml.evaluate._ranking import Ranking, ranking_scores
from jaxml.evaluate._retrieval import Retrieval, retrieval_scores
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
