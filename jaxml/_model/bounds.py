"""What a generalisation bound reports."""

import dataclasses

from jaxml._runtime.pytree import describe


@dataclasses.dataclass(frozen=True)
class Bound:
    value: float
    """With probability 1 - delta, and if nothing is `violated`, the true risk is at most this."""
    terms: dict[str, float]
    """The parts that add up to `value`."""
    constants: dict[str, float]
    """The quantities that went into them."""
    vacuous: bool
    """Whether `value` promises no more than a trivial model gives."""
    violated: tuple[str, ...]
    """The theorem's assumptions that are seen not to hold."""

    def __repr__(self) -> str:
        flags = {"violated": list(self.violated)} if self.violated else {}
        return describe("Bound", value=self.value, **self.terms, vacuous=self.vacuous, **flags)
