"""Batches of labelled rows that go through the training set pass by pass.

Each pass shuffles every class, cuts the rows into small groups of classmates, and deals the groups out in random order.
Without the groups, a batch from many classes would hold too few same pairs. And since each row comes up once a pass,
the batches' gradient errors nearly cancel over it, so a descent settles in far fewer steps than on independent draws.
A step's rows follow from the key and the step's number alone.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._pairs.classes import ClassIndex
from jaxml._pairs.sets import AllPairs, LabelledPairs, all_pairs
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import hashed, nonzero, searchsorted
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.types import AnyArray

# Each round halves the chance that a place has not moved. A pass takes every row in any case, so a few rounds will do.
_ROUNDS = 12


def shuffled(places: AnyArray, count: AnyArray, seed: AnyArray, rounds: int = _ROUNDS) -> AnyArray:
    """Where a random order of `count` things puts some of them: Hoang, Morris and Rogaway's swap-or-not shuffle."""

    def one_round(_: object, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        places, seed = state[0], hashed(state[1] + np.uint32(0x9E3779B9))
        mirrored = seed % count - places
        partners = jnp.minimum(mirrored, mirrored + count)  # One of the two has wrapped around.
        return places ^ ((places ^ partners) * (hashed(seed ^ jnp.maximum(places, partners)) >> 31)), seed

    state = one_round(0, (places, seed))  # This gives the places their final shape.
    # Unrolled, the rounds can take XLA minutes to fuse.
    return lax.fori_loop(1, rounds, one_round, state)[0]


def _distinct_pairs(slots: AnyArray | int, rows: AnyArray) -> AnyArray:
    """The ordered pairs of slots that hold different rows, when so many rows fill them in turn."""
    each, extra = slots // rows, slots % rows
    return slots**2 - rows * each**2 - extra * (2 * each + 1)


@pytree
class Sweep:
    """The sampler. A pass is a list of slots, class after class, and a class's rows fill its slots in turn."""

    order: AnyArray
    """The rows, class after class. The next two are in this order."""
    sizes: AnyArray
    """The number of rows in a row's class."""
    ends: AnyArray
    """The number of slots in a row's class and those before it."""
    batch_size: int = static()
    group: int = static()
    """How many neighbouring slots are dealt together."""

    @staticmethod
    def _of(order: AnyArray, classes: ClassIndex, slots: AnyArray, batch_size: int, group: int) -> "Sweep":
        """`slots` has, for each row, the number of slots of its class. Any padding comes last in `order`."""
        opens_class = (classes.order[classes.first[order]] == order) & (classes.size > 0)
        places = order, classes.size[order], (slots[order] * opens_class).cumsum()
        order, sizes, ends = (each.astype("uint32") for each in places)
        return Sweep(order, sizes, ends, batch_size, group)

    def __call__(self, key: Array, first_step: AnyArray, count: int) -> AnyArray:
        """A row of row numbers for each of `count` steps."""
        return self.rows(jax.random.key_data(key), first_step, count)

    def rows(self, key_bits: AnyArray, first_step: AnyArray, count: int) -> AnyArray:
        size, group, total = self.batch_size, self.group, self.ends[-1]
        steps = first_step.astype("uint32") + jnp.arange(count, dtype="uint32")[:, None]
        steps_a_pass, whole_groups = (total + size - 1) // size, total // group
        seed = hashed(hashed(steps // steps_a_pass + hashed(key_bits[:1])) ^ key_bits[-1:])
        within = jnp.arange(size, dtype="uint32")
        if size == 2:  # A lone group would never give a different pair, so half the steps take a row of the next.
            coins = hashed(seed + steps)
            turns = within & coins
            within = 2 * turns + ((within ^ (coins >> 1) ^ (turns & (coins >> 2))) & 1)
        # A short last group is not shuffled, so the pass then starts at a random group. Its last batch wraps around.
        start = hashed(~seed) % whole_groups * group * (total % group > 0)
        places = (start + steps % steps_a_pass * size + within) % total
        groups = jnp.where(places // group < whole_groups, shuffled(places // group, whole_groups, seed), whole_groups)
        slots = jnp.minimum(groups * group + group, total) - 1 - places % group
        first = searchsorted(self.ends, slots, side="right").astype("uint32")
        sizes = self.sizes[first]
        return self.order[first + shuffled((self.ends[first] - 1 - slots) % sizes, sizes, hashed(seed) + first)]


@jit("batch_size")
def over_rows(classes: ClassIndex, batch_size: int) -> Sweep:
    """Batches of distinct rows, in which every row is as likely as any other."""
    # A group may span two classes. Those of even size come first, so that no class of 2 is cut in half. Otherwise
    # the order is scrambled, and follows from the rows' numbers and not from the classes' names.
    kind = classes.size % 2 + (classes.size == 1) + 3 * (classes.size == 0)
    scrambled = hashed(classes.order[classes.first].astype("uint32"))
    return Sweep._of(jnp.lexsort((scrambled, kind)), classes, classes.size, batch_size, group_size(batch_size))


def group_size(batch_size: int) -> int:
    """Groups of 4 classmates, unless that would leave a batch only one class."""
    return 4 if batch_size >= 8 else min(batch_size, 2)


@jit("batch_size")
def over_pairs(pairs: LabelledPairs, batch_size: int) -> tuple[Sweep, AllPairs]:
    """Batches for a mean over all pairs, and each row's weights as a member of one, which keep that mean unbiased.

    Classes are sampled in proportion to the total weight of their pairs. Otherwise a rare class, which is in many
    of the different pairs, would be missing from most batches. The weights need whole groups, in the class and the
    batch, so a small class repeats its rows, and a batch of odd size is cut by one.
    """
    points, classes, batch_size = all_pairs(pairs), pairs.classes, batch_size - batch_size % 2
    group, dtype = group_size(batch_size) if batch_size % 4 == 0 else 2, points.weights.dtype
    repeats = jnp.maximum(jnp.round((classes.size > 0).sum() * pairs.masses()), 1).astype("int32")
    groups = -(-classes.size * repeats // group)
    sweep = Sweep._of(classes.order, classes, groups * group, batch_size, group)
    size, groups, total = (each.astype(float) for each in (classes.size, groups, sweep.ends[-1] // group))

    # How often a batch holds a given pair of slots, if they are in one group and if they are not.
    linked = batch_size * (group - 1) / (2 if batch_size == 2 else 1)
    together = linked / (total * group * (group - 1))
    apart = (batch_size * (batch_size - 1) - linked) / nonzero(total * (total - 1) * group**2)
    in_groups, in_class = groups * _distinct_pairs(group, nonzero(size)), _distinct_pairs(groups * group, nonzero(size))
    as_classmates = (together * in_groups + apart * (in_class - in_groups)) / nonzero(size * (size - 1))
    copies = nonzero(groups * group) / nonzero(size)
    points = dataclasses.replace(
        points,
        weights=(points.weights / copies).astype(dtype),
        same_factors=(points.same_factors * copies / nonzero(as_classmates)).astype(dtype),
        different_factors=(points.different_factors / (apart * copies)).astype(dtype),
    )
    return sweep, points
