"""Tracks of pedestrians or vehicles: the settings of each kind, a recording of them, and simulated crowds."""

from dataclasses import dataclass, replace

import numpy as np

NEIGHBOURS = 8
MAX_LANE = 1_000_000


@dataclass(frozen=True)
class Layout:
    name: str
    on_road: bool  # y runs along a road, so the axes are never turned or mirrored
    rate: float  # positions a second
    history: int  # positions seen, of which the last is the present
    future: int
    weights: tuple[float, float]  # of Δx² and Δy², in the loss and in the distance to a neighbour
    reach: float  # the farthest neighbour, by that distance
    spacing: tuple[float, float]  # in metres: a usual gap between agents, across and along the heading
    pace: float  # in metres: a usual step
    top_speeds: tuple[float, float]  # in metres a second: the range in which a recording's fastest agents lie
    metric: str

    def reaching(self, metres: float) -> "Layout":
        """With neighbours this far along the road. A jam far ahead tells how a vehicle will move in a few seconds."""
        return replace(self, reach=metres * self.weights[1] ** 0.5) if self.on_road else self


PEDESTRIANS = Layout("pedestrians", False, 2.5, 8, 12, (1.0, 1.0), 10.0, (2.0, 2.0), 0.4, (0.6, 4), "ade")
# By these weights, the next lane is as near as 23 m ahead, and the reach is 400 m along the road.
VEHICLES = Layout("vehicles", True, 5.0, 16, 25, (20.0, 0.5), 400 * 0.5**0.5, (3.7, 25.0), 2.0, (10, 40), "rmse_5s")
LAYOUTS = (PEDESTRIANS, VEHICLES)  # saved weights hold an index into this


@dataclass(frozen=True)
class Recording:
    """Tracks that share a place and a clock: one row per agent and frame, sorted by agent and then by frame."""

    scene: str
    agent: np.ndarray
    frame: np.ndarray
    points: np.ndarray  # x and y in metres, and on a road perhaps a third column: the lane, or NaN
    step: int  # frames from one position to the next
    part: str = ""  # train, validation or test, if the user has said which

    def contiguous_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row, how many positions of its agent come before it and after it with no gap."""
        opens = np.ones(len(self.frame), dtype=bool)
        opens[1:] = (np.diff(self.agent) != 0) | (np.diff(self.frame) != self.step)
        starts, run = np.flatnonzero(opens), np.cumsum(opens) - 1
        before = np.arange(len(opens)) - starts[run]
        return before, np.diff(starts, append=len(opens))[run] - 1 - before


# The simulator: groups cross a square. Each person follows the one ahead in their group, and gives way to everyone.

GROUPS, PEOPLE = 3, 8
POSITIONS = 24  # of each person in an episode
SUBSTEPS = 2
RELAXATION = 0.4  # seconds to take up a wanted velocity
LAG = 1.8  # seconds behind the person followed
TURN_RATE, TURN_MEMORY = 0.2, 2.0  # a leader's usual radians a second, and the seconds for which a turn lasts
LOOK_AHEAD = 2.5  # seconds
CLEARANCE = 0.9  # metres that people want between them
JITTER = 0.005  # metres


def simulate(episodes: int, rng: np.random.Generator) -> Recording:
    """Independent episodes, one after another. Vectors in the plane are complex numbers here."""
    shape = (episodes, PEOPLE)
    group = np.sort(rng.integers(GROUPS, size=shape), 1)
    place_in_line = np.tril(group[:, :, None] == group[:, None], -1).sum(2)

    def scatter(spread: float) -> np.ndarray:
        return rng.normal(0, spread, shape) + 1j * rng.normal(0, spread, shape)

    def by_group(low: float, high: float) -> np.ndarray:
        return np.take_along_axis(rng.uniform(low, high, (episodes, GROUPS)), group, 1)

    wanted = by_group(0.7, 1.5) * np.exp(1j * by_group(0, 2 * np.pi))
    position = -wanted * (by_group(2, 5) + LAG * place_in_line) + scatter(0.3)
    velocity, turning = wanted, rng.normal(0, TURN_RATE, shape)

    seconds, track = 1 / (PEDESTRIANS.rate * SUBSTEPS), []
    kept = np.exp(-seconds / TURN_MEMORY)
    for _ in range(POSITIONS):
        for _ in range(SUBSTEPS):
            turning = kept * turning + rng.normal(0, TURN_RATE * np.sqrt(1 - kept**2), shape)
            wanted = wanted * np.exp(1j * seconds * turning)
            aim = np.where(place_in_line > 0, (np.roll(position, 1, 1) - position) / LAG, wanted)
            velocity = velocity + seconds * ((aim - velocity) / RELAXATION + avoidance(position, velocity))
            position = position + seconds * velocity
        track.append(position + scatter(JITTER))

    points = np.stack(track, 2).ravel()  # by episode, person and frame
    agent, tick = np.divmod(np.arange(len(points)), POSITIONS)
    return Recording("simulated", agent, agent // PEOPLE * POSITIONS + tick, np.stack([points.real, points.imag], 1), 1)


def avoidance(position: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """Each person's acceleration away from where the others will be at their nearest."""
    gap, relative_velocity = position[:, :, None] - position[:, None], velocity[:, :, None] - velocity[:, None]
    wait = np.clip(-(gap * relative_velocity.conj()).real / (np.abs(relative_velocity) ** 2 + 0.1), 0, None)
    miss = gap + wait * relative_velocity
    distance = np.abs(miss)
    push = 2 * np.exp(-wait / LOOK_AHEAD - (distance / CLEARANCE) ** 2)
    return (push / (distance + 0.2) * miss).sum(2)
