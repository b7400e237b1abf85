"""Your own learner, with the library's input checks, kernels, anchors, descent and saving.

`space` turns data into Euclidean coordinates. Compute an operator on them in closed form, or
descend to one with `minimize`. Maurer's method, LMNN and NCA are written on the same two calls.
"""

from jaxml._descent.preconditioner import Preconditioner
from jaxml._space.space import Space
from jaxml.learn._minimize import DescentFit, minimize
from jaxml.learn._objective import Defaults, Objective, Stopping
from jaxml.learn._row_loss import RowLoss
from jaxml.learn._space import space

__all__ = ["Defaults", "DescentFit", "Objective", "Preconditioner", "RowLoss", "Space", "Stopping", "minimize", "space"]
