"""A greedy ordering on the quotient graph, by approximate minimum fill.

The graph and its degrees are those of P. Amestoy, T. Davis and I. Duff, SIAM J. Matrix Anal. Appl.
17 (1996), 886-905. The score is the mean fill of E. Rothberg and S. Eisenstat, ibid. 19 (1998),
682-695. SciPy's only ordering of this kind comes with a factorisation, and takes far longer.

An eliminated vertex becomes an *element*, which stands for the clique of the variables in its list.
A variable's list holds its elements, then its remaining neighbours. Variables with the same list
merge into one, whose weight counts them.
"""

import math

import numpy as np

from sparsekit.kernels.runtime.jit import Arrays, Buffer, compiled
from sparsekit.kernels.runtime.simd import raw


def minimum_degree(indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The vertices of a graph with no loops, in the order of their elimination."""
    n, total = len(weights), int(weights.sum())
    order = np.empty(n, np.int32)
    # New elements go at the end, and nothing is compacted: pages that stay unused cost nothing.
    room = 2 * len(indices) + 32 * n
    while True:
        lists = np.empty(room, np.int32)
        lists[: len(indices)] = indices
        sizes = np.diff(indptr).astype(np.int32), weights.astype(np.int32)
        counts, links = np.zeros((2, n), np.int32), np.full((6, n), -1, np.int32)
        state: Arrays = indptr.astype(np.int64), np.ones(n, np.int64), *sizes, *counts, *links
        if _eliminate(lists, state, np.full(total + 1, -1, np.int32), order):
            return order
        room *= 4


@compiled
def _eliminate(storage: Buffer, state: Arrays, queues: Buffer, result: Buffer) -> bool:
    """Returns False if `storage` runs out. `queues` heads a list of variables for each score."""
    lists, head, order = raw((storage, queues, result))
    start, stamp, length, weight, elements, degree = raw(state)[:6]
    after, before, score, bucket, follower, last = raw(state)[6:]
    n, left = len(result), len(queues) - 1
    for i in range(n):
        for at in range(start[i], start[i + 1]):
            degree[i] += weight[lists[at]]
        after[i], last[i], score[i] = head[degree[i]], i, degree[i]
        if after[i] >= 0:
            before[after[i]] = i
        head[degree[i]] = i

    # An element's stamp is 0 once it is absorbed. From `now` up, it tells the weight of its
    # variables that lie outside the newest element.
    free, now, least, placed, widest = start[n], 2, 0, 0, 0
    while left:
        if free + n > len(storage):
            return False
        while head[least] < 0:
            least += 1
        pivot = head[least]
        head[least] = after[pivot]
        if after[pivot] >= 0:
            before[after[pivot]] = -1
        left -= weight[pivot]
        weight[pivot] = 0

        # Form the new element. A negative weight marks its variables.
        first, size = free, 0
        for k in range(elements[pivot] + 1):
            low, high = start[pivot] + k, start[pivot] + length[pivot]
            if k < elements[pivot]:
                e = lists[low]
                low, high, stamp[e] = start[e], start[e] + length[e], 0
            for at in range(low, high):
                i = lists[at]
                if weight[i] > 0:
                    size += weight[i]
                    weight[i], lists[free] = -weight[i], i
                    free += 1
                    if after[i] >= 0:
                        before[after[i]] = before[i]
                    if before[i] >= 0:
                        after[before[i]] = after[i]
                    else:
                        head[score[i]] = after[i]

        for k in range(first, free):
            i = lists[k]
            for at in range(start[i], start[i] + elements[i]):
                e = lists[at]
                if stamp[e]:
                    stamp[e] = (stamp[e] if stamp[e] >= now else degree[e] + now) + weight[i]

        # Prune each variable's list, add up its degree outside the element, and hash it.
        for k in range(first, free):
            i = lists[k]
            low = kept = start[i]
            outside = key = 0
            for at in range(low, low + elements[i]):
                e = lists[at]
                if stamp[e] > now:
                    outside += stamp[e] - now
                    key += e
                    lists[kept] = e
                    kept += 1
                else:
                    stamp[e] = 0
            middle = kept
            for at in range(low + elements[i], low + length[i]):
                j = lists[at]
                if weight[j] > 0:
                    outside += weight[j]
                    key += j
                    lists[kept] = j
                    kept += 1
            if outside:
                lists[kept], lists[middle] = lists[middle], pivot
                elements[i], length[i] = middle - low + 1, kept - low + 1
                degree[i] = outside if outside < degree[i] else degree[i]
                # Out of the queues, a variable's links serve for its bucket.
                score[i] = key = (key & 1023) % n
                after[i], bucket[key] = bucket[key], i
            else:  # It makes no more fill, so it goes with the pivot.
                follower[last[pivot]], last[pivot] = i, last[i]
                size += weight[i]
                left += weight[i]
                weight[i] = 0
        widest = size if size > widest else widest
        now += widest + 1

        # Merge the variables of a bucket whose lists are the same.
        for k in range(first, free):
            i = lists[k]
            if not weight[i]:
                continue
            key = score[i]
            i, bucket[key] = bucket[key], -1
            while i >= 0 and after[i] >= 0:
                for at in range(start[i], start[i] + length[i]):
                    stamp[lists[at]] = now
                previous, j = i, after[i]
                while j >= 0:
                    at, stop = start[j], start[j] + length[j]
                    while length[j] == length[i] and at < stop and stamp[lists[at]] == now:
                        at += 1
                    if at == stop:
                        follower[last[i]], last[i] = j, last[j]
                        weight[i] += weight[j]
                        weight[j], after[previous] = 0, after[j]
                    else:
                        previous = j
                    j = after[j]
                now += 1
                i = after[i]

        # Queue the variables that remain. Pairs within the new element are no longer fill.
        kept = first
        for k in range(first, free):
            i = lists[k]
            own = -weight[i]
            if own:
                inside = size - own
                reach = degree[i] + inside if degree[i] + size < left else left - own
                key = int(math.sqrt((reach * reach - inside * inside) / math.sqrt(own)))
                weight[i], degree[i], score[i], lists[kept] = own, reach, key, i
                after[i], before[i] = head[key], -1
                if after[i] >= 0:
                    before[after[i]] = i
                head[key], least = i, key if key < least else least
                kept += 1
        start[pivot], length[pivot], degree[pivot], free = first, kept - first, size, kept
        while pivot >= 0:
            order[placed], pivot = pivot, follower[pivot]
            placed += 1
    return True
