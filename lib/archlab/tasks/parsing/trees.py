"""From arc scores to the best tree with one root (Chu, Liu and Edmonds), in O(n²) and with no recursion."""

import numpy as np


def best_tree(scores: np.ndarray) -> list[int]:
    """scores [dependent, head], where 0 is the root -> the heads of words 1 to n."""
    scores = np.nan_to_num(scores.astype(float), nan=-1e9, posinf=1e9, neginf=-1e9)
    np.fill_diagonal(scores, scores.max())  # never used, so it must not widen the range below
    heads = _arborescence(scores.copy())
    if heads.count(0) > 1:
        # A toll on root arcs that outweighs any gain leaves only the one that a tree must have.
        scores[:, 0] -= 1 + len(scores) * np.ptp(scores[1:])
        heads = _arborescence(scores)
    return heads


def _arborescence(scores: np.ndarray) -> list[int]:
    """Follow best heads from each word. A cycle becomes a new group, in one member's row and column."""
    n, every = len(scores), np.arange(len(scores))
    np.fill_diagonal(scores, -np.inf)
    arcs = np.arange(n * n).reshape(n, n)  # the original arc that each cell stands for
    group, inside, entering = list(range(n)), [-1] * n, [0] * n
    settled, best = every == 0, np.zeros(n)
    for node in range(1, n):
        path: list[int] = []
        while not settled[node]:
            head = int(scores[node].argmax())
            entering[group[node]], best[node] = int(arcs[node, head]), scores[node, head]
            path.append(node)
            if not settled[head] and head in path:
                path, cycle = path[: path.index(head)], np.array(path[path.index(head) :])
                gains = scores[cycle] - best[cycle, None]
                scores[head], arcs[head] = gains.max(0), arcs[cycle[gains.argmax(0)], every]
                through = cycle[scores[:, cycle].argmax(1)]
                scores[:, head], arcs[:, head] = scores[every, through], arcs[every, through]
                scores[:, cycle[1:]] = scores[head, head] = -np.inf
                settled[cycle[1:]] = True
                for member in cycle:
                    inside[group[member]] = len(inside)
                group[head] = len(inside)
                inside.append(-1)
                entering.append(0)
            node = head
        settled[path] = True
    # Outermost groups first. The arc that enters a group replaces those of the groups that it passes into.
    heads, replaced = [0] * n, {0}
    for outer in reversed(range(len(inside))):
        if outer not in replaced:
            inner, heads[entering[outer] // n] = divmod(entering[outer], n)
            while inner != outer:
                replaced.add(inner)
                inner = inside[inner]
    return heads[1:]
