"""scikit-learn's own checks, which compile for many shapes."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import jaxml.sklearn
from tests.sklearn.test_sklearn import SMALL, TRANSFORMERS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", [name if name == "LFDA" else pytest.param(name, marks=pytest.mark.slow) for name in TRANSFORMERS]
)
def test_check_estimator(name):
    estimator = getattr(jaxml.sklearn, name)(**({} if name == "Adapter" else SMALL.get(name, {})))
    assert sum(result["status"] == "passed" for result in check_estimator(estimator, on_skip=None)) > 40
