"""Placing the unknowns whose diagonal entry is too weak to pivot on, such as constraints.

Pivots are only ever exchanged within a panel, so the order must see to it that each weak unknown
has gained a diagonal entry by its turn, or has a weak partner beside it for a 2 × 2 pivot.
"""

from typing import Final, NamedTuple

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.runtime.jit import Arrays, Buffer, compiled
from sparsekit.kernels.runtime.simd import raw

from .scaling import Scaled

# In a matrix whose rows peak near 1: a weak diagonal entry.
_WEAK: Final = 1e-3
# The least that eliminating a partner must add to a weak diagonal entry.
_SUPPORT: Final = 1e-3


class WeakRows(NamedTuple):
    """The weak unknowns of a matrix."""

    rows: np.ndarray
    partners: HostMatrix | None = None
    """A row for each, which lists the unknowns that it is strongly coupled to."""
    matches: np.ndarray | None = None
    """For each, the place in `rows` of its match if that is weak too, and otherwise -1."""
    need_exchange: bool = False
    """Whether the matrix is general, and only an exchange of rows gives them all a pivot."""


def find_weak_rows(scaled: Scaled) -> WeakRows:
    """Eliminating `j` adds about `aᵢⱼ aⱼᵢ` to `aᵢᵢ`, which must be more than it has."""
    rows, n = np.flatnonzero(scaled.diagonal < _WEAK), len(scaled.diagonal)
    if not len(rows):
        return WeakRows(rows)
    parts = [abs(side[rows]) for side in scaled.sides]
    for part, own, others in zip(parts, scaled.scales, scaled.scales[::-1], strict=True):
        part.data *= np.repeat(own[rows], np.diff(part.indptr))
        part.data *= others[part.indices]
    gains = scipy.sparse.csr_array(parts[0].multiply(parts[-1]), (len(rows), n))
    partners = gains > _SUPPORT
    is_alone = np.diff(partners.indptr) == 0
    rows, places = rows[~is_alone], np.full(n + 1, -1)
    places[rows] = np.arange(len(rows))
    matches = places[np.full(len(rows), n) if scaled.matching is None else scaled.matching[rows]]
    need_exchange = len(parts) == 2 and bool(is_alone.any() or matches.max() >= 0)
    return WeakRows(rows, partners[~is_alone], matches, need_exchange)


def postpone(weak: WeakRows, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`order` with the weak unknowns moved back as far as need be, and the (k, 2) pairs."""
    n, count = len(order), len(weak.rows)
    if not count:
        return order, np.empty((0, 2), np.intp)
    turns = np.empty(n, np.int64)
    turns[order] = np.arange(n)
    is_strong = np.ones(n, np.int8)
    is_strong[weak.rows] = 0
    assert weak.partners is not None
    assert weak.matches is not None
    supported = weak.partners.T.tocsr()[order]
    links = supported.indptr.astype(np.int64), supported.indices.astype(np.int64), is_strong[order]
    own_turns, mates = turns[weak.rows], np.full(count, -1)
    _postpone(links, np.arange(count + 1), own_turns.copy(), own_turns, weak.matches, mates)
    firsts = np.flatnonzero(mates > np.arange(count))
    # Those that move come after the unknown whose turn they share, with each pair together.
    keys = turns * (count + 1)
    ties = np.where(mates < 0, np.arange(count), np.minimum(mates, np.arange(count)))
    keys[weak.rows] = own_turns * (count + 1) + 1 + ties
    order = order[np.argsort(keys[order], kind="stable")]
    return order, weak.rows[np.column_stack([firsts, mates[firsts]])]


@compiled
def _postpone(
    links: Arrays, parents: Buffer, first: Buffer, turns: Buffer, matches: Buffer, mates: Buffer
) -> None:
    """Raise the `turns` of the weak unknowns from those they had at `first`, and pair them.

    One strong unknown supports one weak one, and ties it to the others that it touches. Each class
    of tied unknowns keeps one back, since together they may be singular, as are the pressures of a
    closed region. That is exact for networks: A. de Niet and F. Wubs, IMA J. Numer. Anal. 29
    (2009), 208-234. The last class stands for the ground, and keeps none back.
    """
    starts, supported, is_strong = raw(links)
    parent, was, turn, match, mate = raw((parents, first, turns, matches, mates))
    ground = len(turns)
    for now in range(len(links[2])):
        low, high = starts[now], starts[now + 1]
        if low == high or not is_strong[now]:
            continue
        earliest = latest = ground
        is_grounded = high - low == 1
        for entry in range(low, high):
            root = supported[entry]
            while parent[root] != root:
                parent[root] = parent[parent[root]]
                root = parent[root]
            if root == ground:
                is_grounded = True
                continue
            turn[root] = now if now > turn[root] else turn[root]
            if earliest == ground or was[root] < was[earliest]:
                earliest = root
            if latest == ground or was[root] >= was[latest]:
                latest = root
        parent[earliest] = ground if is_grounded else latest

    # Along each cycle of the matching. An odd one leaves an unknown over, to follow its match.
    for start in range(ground):
        weak = start
        while weak >= 0 and mate[weak] < 0 and match[weak] >= 0 and match[weak] != weak:
            other = match[weak]
            if mate[other] >= 0:
                turn[weak] = turn[other] + 1 if turn[other] >= turn[weak] else turn[weak]
                break
            mate[weak], mate[other] = other, weak
            turn[weak] = turn[other] = turn[other] if turn[other] > turn[weak] else turn[weak]
            weak = match[other]
