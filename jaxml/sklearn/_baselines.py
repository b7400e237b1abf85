"""The baselines as transformers."""

from typing import Any, Self

from jaxml.baselines import gblmnn, kpca, lmnn, nca, scml
from jaxml.sklearn._base import Embedder, SupervisedTransformer


class LMNN(Embedder):
    """`baselines.lmnn.fit` as a transformer."""

    _function = staticmethod(lmnn.fit)

    def __init__(
        self,
        *,
        kernel: Any = None,
        gamma: float | None = None,
        anchors: Any = None,
        rank: int | None = None,
        k: int = 3,
        push: float = 0.5,
        optimizer: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        tol: float | None = None,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())


class NCA(Embedder):
    """`baselines.nca.fit` as a transformer."""

    _function = staticmethod(nca.fit)

    def __init__(
        self,
        *,
        kernel: Any = None,
        gamma: float | None = None,
        anchors: Any = None,
        rank: int | None = None,
        optimizer: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        tol: float | None = None,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())


class KernelPCA(Embedder):
    """`baselines.kpca.fit` as a transformer. It needs no labels."""

    _function = staticmethod(kpca.fit)

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        gamma: float | None = None,
        anchors: Any = None,
        rank: int | None = None,
        whiten: bool = False,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """`y` is ignored."""
        return super().fit(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags


class GBLMNN(Embedder):
    """`baselines.gblmnn.fit` as a transformer."""

    _function = staticmethod(gblmnn.fit)

    def __init__(
        self,
        *,
        num_trees: int = 50,
        depth: int = 4,
        learning_rate: float = 0.01,
        rank: int | None = None,
        k: int = 3,
        push: float = 0.5,
        max_steps: int | None = None,
        tol: float | None = None,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())


class SCML(Embedder):
    """`baselines.scml.fit` as a transformer."""

    _function = staticmethod(scml.fit)

    def __init__(
        self,
        *,
        lam: float = 1e-4,
        num_bases: int = 400,
        k: int = 3,
        impostors: int = 10,
        kernel: Any = None,
        gamma: float | None = None,
        anchors: Any = None,
        optimizer: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        tol: float | None = None,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())


class LocalSCML(SupervisedTransformer):
    """`baselines.scml.fit_local`. It has no embedding, so `transform` gives each row's dissimilarity
    to every training row, for `KNeighborsClassifier(metric="precomputed")`."""

    _function = staticmethod(scml.fit_local)

    def __init__(
        self,
        *,
        lam: float = 1e-4,
        num_bases: int = 400,
        k: int = 3,
        impostors: int = 10,
        optimizer: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        tol: float | None = None,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the dissimilarity, and keep the rows."""
        X, y = self._checked(X, y)
        self._learn(X, y)
        self.rows_ = X.copy()
        return self

    def _transform(self, X: Any) -> Any:
        return self.metric_.pairwise(X, self.rows_)

    @property
    def _n_features_out(self) -> int:
        return len(self.rows_)
