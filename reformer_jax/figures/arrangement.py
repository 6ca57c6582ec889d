"""Places for a small graph's nodes, found by local search on a grid.

Edges are straight, with a label at the middle. Force-directed layouts ignore the size of that text.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

_COLUMNS, _ROWS, _STARTS = 5, 5, 4
_CLEARANCE, _STRETCH = 8, 1.25
_STUB = 26  # The least of an arrow that shows on each side of its label.
_COLLISION, _CROSSING = 100_000, 12


@dataclasses.dataclass(frozen=True)
class Problem:
    """A graph to place in a panel of size `room`. `anchors` say where each node's box is in the picture."""

    room: Float[np.ndarray, " 2"]
    node_sizes: Float[np.ndarray, "nodes 2"]
    anchors: Float[np.ndarray, "nodes 2"]
    ends: Int[np.ndarray, "edges 2"]
    label_sizes: Float[np.ndarray, "edges 2"]


def arrange(problem: Problem) -> tuple[Float[np.ndarray, "nodes 2"], bool]:
    """Node centres, and whether they are clear: no text touches other text or another's arrow."""
    count, random = len(problem.node_sizes), np.random.default_rng(0)
    sizes = np.concatenate([problem.node_sizes, problem.label_sizes])
    reach = (problem.room - sizes.max(axis=0)) / 2
    grid = np.meshgrid(np.linspace(-1, 1, _COLUMNS), np.linspace(-1, 1, _ROWS))
    slots = (np.stack(grid, axis=-1).reshape(-1, 2) * reach).astype(np.float32)
    attempts = [_descend(problem, slots, random.permutation(len(slots))[:count]) for _ in range(_STARTS)]
    cost, centres = min(attempts, key=lambda attempt: attempt[0])
    # Stretching only widens the gaps.
    centres = centres * np.minimum(2 * reach / np.maximum(np.ptp(centres, axis=0), 1), _STRETCH)
    texts = np.concatenate([centres, centres[problem.ends].mean(axis=1)])
    low, high = (texts - sizes / 2).min(axis=0), (texts + sizes / 2).max(axis=0)
    return centres - (low + high) / 2, cost < _COLLISION


def _descend(
    problem: Problem, slots: Float[np.ndarray, "slots 2"], places: Int[np.ndarray, " nodes"]
) -> tuple[float, Float[np.ndarray, "nodes 2"]]:
    """Makes the best move of one node, or swap of two, until none helps."""
    node, slot = np.divmod(np.arange(len(places) * len(slots)), len(slots))
    cost = np.inf
    while True:
        moves = np.where(places == slot[:, None], places[node, None], places)
        moves[np.arange(len(moves)), node] = slot
        costs = _costs(problem, slots[moves])
        if costs.min() > cost - 1e-3:
            return cost, slots[places]
        cost, places = float(costs.min()), moves[costs.argmin()]


def _costs(problem: Problem, centres: Float[np.ndarray, "layouts nodes 2"]) -> Float[np.ndarray, " layouts"]:
    starts, stops = centres[:, problem.ends[:, 0]], centres[:, problem.ends[:, 1]]
    steps = stops - starts
    lengths = np.hypot(steps[..., 0], steps[..., 1]) + 1e-3
    # The share of each arrow that its label and the larger of its nodes hide.
    across = np.abs(steps) + 1e-3
    hidden = (problem.label_sizes / across).min(axis=-1)
    hidden += (problem.node_sizes[problem.ends] / across[:, :, None]).min(axis=-1).max(axis=-1)
    cramped = lengths * (1 - hidden) < 2 * _STUB

    collisions = cramped.sum(axis=1) + _collisions(problem, centres, starts, stops)
    spread = centres - centres.mean(axis=1, keepdims=True)
    wanted = (problem.anchors - problem.anchors.mean(axis=0)) * problem.room
    return (
        _COLLISION * collisions
        + _CROSSING * _crossings(starts, stops).sum(axis=(1, 2)) / 2
        + (((lengths - 185) / 70) ** 2).sum(axis=1)
        + 0.6 * (steps[..., 0] < 0).sum(axis=1)  # An arrow reads best from left to right.
        + (((spread - wanted) / 220) ** 2).sum(axis=(1, 2))
    )


def _collisions(
    problem: Problem,
    centres: Float[np.ndarray, "layouts nodes 2"],
    starts: Float[np.ndarray, "layouts edges 2"],
    stops: Float[np.ndarray, "layouts edges 2"],
) -> Int[np.ndarray, " layouts"]:
    """Texts that touch each other, and arrows that pass through a text not their own."""
    nodes, edges = centres.shape[1], starts.shape[1]
    x, y = np.concatenate([centres, (starts + stops) / 2], axis=1).transpose(2, 0, 1)
    sizes = np.concatenate([problem.node_sizes, problem.label_sizes]).astype(np.float32)
    wide, high = (sizes + _CLEARANCE).T / 2
    dx, dy = x[:, :, None] - x[:, None], y[:, :, None] - y[:, None]
    touching = (np.abs(dx) < wide[:, None] + wide) & (np.abs(dy) < high[:, None] + high)
    touching &= np.tri(nodes + edges, k=-1, dtype=bool)

    # A segment meets a rectangle unless x, y or the segment's normal separates them.
    dx, dy = dx[:, nodes:], dy[:, nodes:]
    half_x, half_y = ((stops - starts) / 2).transpose(2, 0, 1)[..., None]
    pierced = (np.abs(dx) < np.abs(half_x) + wide) & (np.abs(dy) < np.abs(half_y) + high)
    pierced &= np.abs(dx * half_y - dy * half_x) < wide * np.abs(half_y) + high * np.abs(half_x)
    own = np.column_stack([problem.ends, nodes + np.arange(edges)])
    pierced[:, np.arange(edges)[:, None], own] = False
    return touching.sum(axis=(1, 2)) + pierced.sum(axis=(1, 2))


def _crossings(
    starts: Float[np.ndarray, "layouts edges 2"], stops: Float[np.ndarray, "layouts edges 2"]
) -> Bool[np.ndarray, "layouts edges edges"]:
    def side(points: Float[np.ndarray, "layouts edges 2"]) -> Float[np.ndarray, "layouts edges edges"]:
        steps, offsets = (stops - starts)[:, :, None], points[:, None] - starts[:, :, None]
        return steps[..., 0] * offsets[..., 1] - steps[..., 1] * offsets[..., 0]

    straddles = side(starts) * side(stops) < -1
    return straddles & straddles.transpose(0, 2, 1)
