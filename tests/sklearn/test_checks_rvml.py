"""In a file of its own, since tests run in parallel by file and this one compiles for many shapes."""

from sklearn.utils.estimator_checks import check_estimator

from jaxml.sklearn import RVML


def test_check_estimator():
    assert sum(result["status"] == "passed" for result in check_estimator(RVML(), on_skip=None)) > 40
