"""Batches of labelled rows that go through the training set pass by pass.

Each pass shuffles every class, cuts the rows into small groups of classmates, and deals the groups out in random order.
Without the groups, a batch from many classes would hold too few same pairs. And since each row comes up once a pass,
the batches' gradient errors nearly cancel over it, so a descent settles in far fewer steps than on independent draws.
A step's rows follow from the key and the step's number alone, and NumPy finds the same ones as a trace.
"""

import dataclasses
import functools

import numpy as np
from jax import Array, lax

from jaxml._inputs import settings
from jaxml._pairs.classes import ClassIndex
from jaxml._pairs.sets import AllPairs, LabelledPairs
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import hashed, nonzero, searchsorted
from jaxml._runtime.padding import pad_rows, pad_zeros
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import namespace, to_host
from jaxml._runtime.types import AnyArray

# Each round halves the chance that a place has not moved. A pass takes every row in any case, so a few rounds will do.
_ROUNDS = 12


def shuffled(places: AnyArray, count: AnyArray, seed: AnyArray, rounds: int = _ROUNDS) -> AnyArray:
    """Where a random order of `count` things puts some of them: Hoang, Morris and Rogaway's swap-or-not shuffle."""
    xp = namespace(places, count, seed)

    def one_round(_: object, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        places, seed = state[0], hashed(state[1] + np.uint32(0x9E3779B9))
        mirrored = seed % count - places
        partners = xp.minimum(mirrored, mirrored + count)  # One of the two has wrapped around.
        return places ^ ((places ^ partners) * (hashed(seed ^ xp.maximum(places, partners)) >> 31)), seed

    state = one_round(0, (places, seed))  # This gives the places their final shape.
    if xp is np:
        return functools.reduce(lambda state, turn: one_round(turn, state), range(1, rounds), state)[0]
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
    def _of(order: AnyArray, classes: ClassIndex, slots: AnyArray, batch_size: int, group: int, padded: int) -> "Sweep":
        """`slots` has, for each row, the number of slots of its class."""
        opens_class = classes.order[classes.first[order]] == order
        places = order, classes.size[order], (slots[order] * opens_class).cumsum()
        order, sizes, ends = pad_rows(tuple(each.astype("uint32") for each in places), padded)
        return Sweep(order, sizes, ends, batch_size, group)

    def __call__(self, key: Array, first_step: AnyArray, count: int) -> AnyArray:
        """A row of row numbers for each of `count` steps."""
        return self.rows(settings.key_bits(key), first_step, count)

    @compiled(("count",), portable=True)
    def rows(self, key_bits: AnyArray, first_step: AnyArray, count: int) -> AnyArray:
        xp, size, group, total = namespace(self.ends, key_bits, first_step), self.batch_size, self.group, self.ends[-1]
        steps = first_step.astype("uint32") + xp.arange(count, dtype="uint32")[:, None]
        steps_a_pass, whole_groups = (total + size - 1) // size, total // group
        seed = hashed(hashed(steps // steps_a_pass + hashed(key_bits[:1])) ^ key_bits[-1:])
        within = xp.arange(size, dtype="uint32")
        if size == 2:  # A lone group would never give a different pair, so half the steps take a row of the next.
            coins = hashed(seed + steps)
            turns = within & coins
            within = 2 * turns + ((within ^ (coins >> 1) ^ (turns & (coins >> 2))) & 1)
        # A short last group is not shuffled, so the pass then starts at a random group. Its last batch wraps around.
        start = hashed(~seed) % whole_groups * group * (total % group > 0)
        dealt = (start + steps % steps_a_pass * size + within) % total
        groups = xp.where(dealt // group < whole_groups, shuffled(dealt // group, whole_groups, seed), whole_groups)
        slots = xp.minimum(groups * group + group, total) - 1 - dealt % group
        first = searchsorted(self.ends, slots, side="right").astype("uint32")
        sizes = self.sizes[first]
        return self.order[first + shuffled((self.ends[first] - 1 - slots) % sizes, sizes, hashed(seed) + first)]


def over_rows(classes: ClassIndex, batch_size: int, padded: int) -> Sweep:
    """Batches of distinct rows, in which every row is as likely as any other."""
    xp = namespace(classes.order)
    # A group may span two classes. Those of even size come first, so that no class of 2 is cut in half. Otherwise
    # the order is scrambled, and follows from the rows' numbers and not from the classes' names.
    kind, scrambled = classes.size % 2 + (classes.size == 1), hashed(classes.order[classes.first].astype("uint32"))
    return Sweep._of(xp.lexsort((scrambled, kind)), classes, classes.size, batch_size, group_size(batch_size), padded)


def group_size(batch_size: int) -> int:
    """Groups of 4 classmates, unless that would leave a batch only one class."""
    return 4 if batch_size >= 8 else min(batch_size, 2)


def over_pairs(pairs: LabelledPairs, batch_size: int, padded: int) -> tuple[Sweep, AllPairs]:
    """Batches for a mean over all pairs, and each row's weights as a member of one, which keep that mean unbiased.

    Classes are sampled in proportion to the total weight of their pairs. Otherwise a rare class, which is in many
    of the different pairs, would be missing from most batches. The weights need whole groups, in the class and the
    batch, so a small class repeats its rows, and a batch of odd size is cut by one.
    """
    pairs, batch_size = to_host(pairs), batch_size - batch_size % 2
    xp, points, classes = namespace(pairs.masses, pairs.classes.size), pairs.points, pairs.classes
    group, dtype = group_size(batch_size) if batch_size % 4 == 0 else 2, points.weights.dtype
    groups = -(-classes.size * xp.maximum(xp.round(len(pairs) * pairs.masses), 1).astype("int32") // group)
    sweep = Sweep._of(classes.order, classes, groups * group, batch_size, group, padded)
    size, groups, total = (each.astype(float) for each in (classes.size, groups, sweep.ends[-1] // group))

    # How often a batch holds a given pair of slots, if they are in one group and if they are not.
    linked = batch_size * (group - 1) / (2 if batch_size == 2 else 1)
    together = linked / (total * group * (group - 1))
    apart = (batch_size * (batch_size - 1) - linked) / nonzero(total * (total - 1) * group**2)
    in_groups, in_class = groups * _distinct_pairs(group, size), _distinct_pairs(groups * group, size)
    as_classmates = (together * in_groups + apart * (in_class - in_groups)) / nonzero(size * (size - 1))
    copies = groups * group / size
    points = dataclasses.replace(
        points,
        weights=(points.weights / copies).astype(dtype),
        same_factors=(points.same_factors * copies / nonzero(as_classmates)).astype(dtype),
        different_factors=(points.different_factors / (apart * copies)).astype(dtype),
    )
    return sweep, pad_zeros(points, padded)
