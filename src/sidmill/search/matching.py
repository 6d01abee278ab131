"""Least-cost matching of rows to distinct columns, for large jobs.

It is the Hungarian method by shortest augmenting paths, as in SciPy, but with vectorised steps, and with all the copies
of a row visited in one step. Copies are common in a catalog, and are otherwise the method's worst case.
"""

import numpy as np

from sidmill.search.nearest_int8 import compiled

FAR = np.float32(1e30)
VISITED = np.int32(2**31 - 1)  # above the bits of any distance
FREE = np.int32(0)  # in place of a row's mark, which is odd
OWNED = np.int32(2**16)  # added to a column's number, so that of equally near columns a free one comes first


def matched(costs: np.ndarray, counts: np.ndarray, barred: np.ndarray) -> np.ndarray:
    """Each row's column. A problem has `counts` consecutive rows of the float32 `costs`, and one row of `barred`."""
    columns = np.empty(len(costs), np.int64)
    _match_each(costs, np.append(0, counts.cumsum()), barred, columns)
    return columns


@compiled
def _match_each(costs: np.ndarray, starts: np.ndarray, barred: np.ndarray, columns: np.ndarray) -> None:
    for problem in range(len(barred)):
        rows = slice(starts[problem], starts[problem + 1])
        _match(costs[rows], barred[problem], columns[rows])


@compiled
def _match(costs: np.ndarray, barred: np.ndarray, columns: np.ndarray) -> None:
    """Add the rows one by one, so that each always has a column of least cost plus price."""
    size, prices = len(barred), np.empty(len(barred), np.float32)
    owners, marks, ranks = np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size, np.int32)
    distances, via, visited = np.empty(size, np.float32), np.empty(size, np.int32), np.empty(size, np.int32)
    cost_bits, distance_bits = costs.view(np.int32), distances.view(np.int32)  # an integer minimum is vectorised
    for column in range(size):
        prices[column], marks[column], ranks[column] = 0, FREE, column
    for new in range(len(costs)):
        own_mark, cheapest = np.int32(0), FAR
        for column in range(size):
            own_mark = np.int32(own_mark + cost_bits[new, column])
            cheapest = min(cheapest, costs[new, column] + prices[column])
            distances[column], via[column], visited[column] = FAR, new, VISITED * barred[column]
        own_mark = np.int32(own_mark | 1)  # a hash, which copies share

        # Dijkstra's algorithm, to the nearest free column.
        row, mark, offset = np.int32(new), own_mark, -cheapest
        while True:
            for column in range(size):
                distance = abs(costs[row, column] + prices[column] + offset)  # below 0 only by rounding
                nearer = (distance < distances[column]) & (visited[column] == 0)
                via[column] = row if nearer else via[column]
                distances[column] = distance if nearer else distances[column]
            least, rank = VISITED, VISITED
            for column in range(size):
                visited[column] = VISITED if marks[column] == mark else visited[column]
                least = min(least, np.int32(distance_bits[column] | visited[column]))
            for column in range(size):
                rank = min(rank, ranks[column] if (distance_bits[column] | visited[column]) == least else VISITED)
            reached = rank % OWNED
            if marks[reached] == FREE:
                break
            row, mark, visited[reached] = owners[reached], marks[reached], VISITED
            offset = distances[reached] - costs[row, reached] - prices[reached]

        length = distances[reached]
        for column in range(size):
            prices[column] += max(length - distances[column], np.float32(0))
        ranks[reached] += OWNED
        while via[reached] != new:  # each row on the path moves one column on
            mover = via[reached]
            left = columns[mover]
            owners[reached], marks[reached], columns[mover] = mover, marks[left], reached
            reached = left
        owners[reached], marks[reached], columns[new] = new, own_mark, reached
