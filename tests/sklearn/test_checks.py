"""scikit-learn's own checks, which compile for many shapes."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import jaxml.sklearn
from tests.sklearn.test_sklearn import SMALL, TRANSFORMERS

# Most checks test the base class that all share. A learner that compiles long takes only those of its own wiring.
WIRING_ONLY = {"GBLMNN", "LocalSCML", "MLKR", "NCA", "SCML"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_check_estimator(name):
    estimator = getattr(jaxml.sklearn, name)(**({} if name == "Adapter" else SMALL.get(name, {})))
    results = check_estimator(estimator, on_skip=None, legacy=name not in WIRING_ONLY)
    assert sum(result["status"] == "passed" for result in results) > (10 if name in WIRING_ONLY else 40)
