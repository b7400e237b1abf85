"""Types for values that are NumPy's on the host, and JAX's on a device or in a trace."""

from typing import TypeAlias, TypeVar

import jax
import numpy as np

AnyArray: TypeAlias = jax.Array | np.ndarray
A = TypeVar("A", jax.Array, np.ndarray, AnyArray)
"""For a check or a conversion that returns the kind of array that it was given."""
Scalar: TypeAlias = AnyArray | np.number | float
"""One number."""
Flag: TypeAlias = AnyArray | np.bool_ | bool
"""One truth value. A traced one cannot steer Python, so it is carried to the result's `status`."""
