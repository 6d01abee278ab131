"""A generated capture: a mannequin in random motion, with muscles that follow the pose and cloth that does not.

Lengths are in millimetres, y is up, z is forward, and the joints are the 22 of SMPL's body.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtr
from torch import Tensor

from sidmill.recipes.body_vae.capture import Capture, chunks
from sidmill.recipes.body_vae.skinning import Rig, rotation_matrices

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Joint:
    parent: str
    at: Triple
    low: Triple  # the range of its axis-angle rotation, in degrees
    high: Triple


# The middle and the left side. The right side is their mirror image.
HALF = {
    "pelvis": Joint("", (0, 950, 0), (-15, -180, -10), (15, 180, 10)),
    "left hip": Joint("pelvis", (90, 890, 0), (-85, -25, -5), (25, 25, 35)),
    "waist": Joint("pelvis", (0, 1060, 0), (-12, -15, -12), (30, 15, 12)),
    "left knee": Joint("left hip", (125, 500, 10), (0, -6, -2), (115, 6, 2)),
    "ribs": Joint("waist", (0, 1190, 0), (-10, -15, -10), (20, 15, 10)),
    "left ankle": Joint("left knee", (145, 85, -10), (-20, -12, -10), (35, 12, 10)),
    "chest": Joint("ribs", (0, 1300, 0), (-8, -12, -8), (12, 12, 8)),
    "left toes": Joint("left ankle", (155, 35, 95), (-25, -2, -2), (10, 2, 2)),
    "neck": Joint("chest", (0, 1470, -10), (-20, -30, -15), (25, 30, 15)),
    "left collar": Joint("chest", (50, 1400, 0), (-5, -15, -10), (5, 15, 20)),
    "head": Joint("neck", (0, 1560, 0), (-20, -30, -12), (20, 30, 12)),
    "left shoulder": Joint("left collar", (190, 1400, 0), (-40, -65, -75), (40, 25, 40)),
    "left elbow": Joint("left shoulder", (470, 1400, -10), (-25, -125, -3), (25, 0, 3)),
    "left wrist": Joint("left elbow", (720, 1400, 0), (-30, -20, -45), (30, 20, 45)),
}
NAMES = [each for name in HALF for each in dict.fromkeys([name, name.replace("left", "right")])]
MIRROR = np.array([-1, 1, 1])  # of positions; rotations mirror by its negative

# Tapered capsules: the joint that moves each, its two ends, and their radii.
CAPSULES: list[tuple[str, Triple, Triple, float, float]] = [
    ("pelvis", (55, 930, -10), (45, 1010, 0), 105, 92),
    ("waist", (42, 1070, 0), (45, 1150, 5), 90, 92),
    ("ribs", (50, 1200, 5), (58, 1260, 10), 95, 100),
    ("chest", (60, 1310, 10), (55, 1360, 0), 100, 88),
    ("neck", (0, 1460, -10), (0, 1540, 0), 54, 48),
    ("head", (0, 1590, 28), (0, 1665, 8), 62, 88),
    ("head", (0, 1640, 85), (0, 1615, 104), 12, 14),
    ("left collar", (70, 1425, -10), (165, 1405, 0), 48, 56),
    ("left shoulder", (205, 1400, 0), (460, 1400, -10), 56, 40),
    ("left elbow", (490, 1400, -10), (710, 1400, 0), 43, 28),
    ("left wrist", (750, 1400, 12), (850, 1400, 15), 27, 21),
    ("left wrist", (750, 1400, -12), (840, 1400, -20), 27, 21),
    ("left hip", (98, 850, 0), (125, 515, 10), 86, 54),
    ("left knee", (127, 480, 5), (131, 380, -10), 52, 57),
    ("left knee", (131, 380, -10), (145, 105, -10), 57, 34),
    ("left ankle", (145, 45, -25), (153, 38, 75), 42, 36),
    ("left toes", (155, 34, 105), (158, 28, 150), 34, 27),
]
BLEND = 10.0  # how softly the capsules merge
FALLOFF = 14.0  # how far one joint's weight reaches into another's flesh
SURFACE_AREA = 2.6e6  # about the number of vertices, times the square of the grid's spacing


def joints() -> list[Joint]:
    """In the order of `NAMES`."""

    def mirrored(left: Joint) -> Joint:
        low, high = np.sort(np.array([left.low, left.high]) * -MIRROR, axis=0)
        return Joint(left.parent.replace("left", "right"), (-left.at[0], *left.at[1:]), tuple(low), tuple(high))

    return [HALF[name] if name in HALF else mirrored(HALF[name.replace("right", "left")]) for name in NAMES]


def angle_ranges() -> np.ndarray:
    """The least and the most of each joint's axis-angle rotation, in radians: (2, joints, 3)."""
    return np.radians([(joint.low, joint.high) for joint in joints()]).swapaxes(0, 1)


def tree() -> Tensor:
    """Each joint's parent."""
    return torch.tensor([NAMES.index(joint.parent) if joint.parent else -1 for joint in joints()])


def mannequin(vertices: int) -> tuple[Rig, np.ndarray]:
    """A rig with roughly this many vertices, and their normals."""
    spacing = (SURFACE_AREA / vertices) ** 0.5
    # Half a cell from the plane of symmetry, and with a row of samples inside each arm, however coarse the grid.
    steps = [
        np.arange(-(low // spacing) - 2, high // spacing + 3) for low, high in ((880, 880), (1400, 360), (130, 180))
    ]
    axes = ((steps[0] + 0.5) * spacing, 1400 + steps[1] * spacing, steps[2] * spacing)
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    cells, faces = surface_net(_distance(grid.reshape(-1, 3)).reshape(grid.shape[:3]) < 0)
    points = grid[0, 0, 0] + (cells + 0.5) * spacing
    for _ in range(4):
        points = points - _distance(points)[:, None] * _normals(points)

    distances, owners = _capsule_distances(points)
    weights = np.exp(-distances / FALLOFF) @ np.eye(len(NAMES))[owners]
    weights[weights < np.sort(weights)[:, -4:-3]] = 0  # four joints to a vertex, as in most rigs
    weights /= weights.sum(1, keepdims=True)
    rig = Rig(
        torch.tensor(points, dtype=torch.float32),
        torch.tensor(faces),
        torch.tensor(weights, dtype=torch.float32),
        tree(),
        torch.tensor([joint.at for joint in joints()], dtype=torch.float32),
    )
    return rig, _normals(points)


def surface_net(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The grid cells that a solid's surface passes through, and outward triangles between them.

    Each edge of the grid that leaves the solid gives a quad, which joins the four cells around that edge.
    """
    quads = []
    for axis in range(3):
        starts = np.argwhere(np.diff(inside, axis=axis))
        u, v = np.eye(3, dtype=int)[[(axis + 1) % 3, (axis + 2) % 3]]
        around = np.stack([starts - u - v, starts - v, starts, starts - u], 1)
        quads.append(np.where(inside[tuple(starts.T)][:, None, None], around, around[:, ::-1]))
    cells, corners = np.unique(np.concatenate(quads).reshape(-1, 3), axis=0, return_inverse=True)
    return cells, corners.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


def _capsule_distances(points: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Signed distances, (points, capsules), and the joint of each capsule."""
    distances, owners = [], []
    for name, start, end, first, last in CAPSULES:
        for owner, side in ((name, 1), (name.replace("left", "right"), MIRROR)):
            reach, along = points * side - start, np.subtract(end, start)
            share = np.clip(reach @ along / (along @ along), 0, 1)
            distances.append(np.linalg.norm(reach - share[:, None] * along, axis=1) - first - share * (last - first))
            owners.append(NAMES.index(owner))
    return np.stack(distances, 1), owners


def _distance(points: np.ndarray) -> np.ndarray:
    return -BLEND * np.log(np.exp(-_capsule_distances(points)[0] / BLEND).sum(1))


def _normals(points: np.ndarray) -> np.ndarray:
    slope = np.stack([_distance(points + step) for step in np.eye(3)], 1) - _distance(points)[:, None]
    return slope / np.linalg.norm(slope, axis=1, keepdims=True)


SMOOTHING = 2.0  # frames; motion and cloth are white noise under a Gaussian of this deviation
CLOTH_MODES = 32  # the k-th has 1 / k of the first's amplitude
CLOTH = 8.0  # root mean square of the first mode's displacement of clothed vertices, mm
NOISE = 0.2  # the scanner's, on each coordinate, mm
FAILURES = 0.01  # the share of frames whose tracking fails
UNCLOTHED = ("neck", "head", "wrist", "ankle", "toes")
X, Y, Z = range(3)


@dataclass(frozen=True)
class Bulge:
    """A mound that rises and slides as its joints bend."""

    at: Triple
    radius: float
    height: float
    slide: Triple
    drivers: tuple[tuple[str, int, int], ...]  # a joint, an axis, and the direction in which turning raises it


# The left side, which is mirrored.
BULGES = {
    "biceps": Bulge((380, 1400, 40), 60, 30, (-70, 0, 0), (("left elbow", Y, -1),)),
    "triceps": Bulge((320, 1400, -50), 60, 16, (30, 0, 0), (("left elbow", Y, 1), ("left shoulder", Y, 1))),
    "elbow": Bulge((470, 1400, -50), 40, 18, (0, 0, 0), (("left elbow", Y, -1),)),
    "forearm": Bulge((580, 1370, 0), 50, 14, (-40, 0, 0), (("left wrist", Z, -1), ("left elbow", X, 1))),
    "deltoid": Bulge((250, 1450, 0), 60, 26, (-40, 0, 0), (("left shoulder", Z, 1),)),
    "trapezius": Bulge((100, 1470, -30), 55, 20, (-20, 10, 0), (("left collar", Z, 1), ("neck", Z, -1))),
    "pectoral": Bulge((110, 1330, 100), 70, 28, (-40, 0, 0), (("left shoulder", Y, -1), ("left collar", Y, -1))),
    "blade": Bulge((110, 1330, -90), 70, 24, (-50, 0, 0), (("left shoulder", Y, 1), ("left collar", Y, 1))),
    "lat": Bulge((150, 1230, -30), 70, 20, (0, 40, 0), (("left shoulder", Z, -1), ("ribs", Z, -1))),
    "belly": Bulge((40, 1090, 95), 85, 32, (0, -40, 0), (("waist", X, 1), ("ribs", X, 1), ("left hip", X, -1))),
    "flank": Bulge((135, 1060, 0), 60, 22, (0, -20, 0), (("waist", Z, -1), ("left hip", Z, 1))),
    "buttock": Bulge((85, 900, -105), 80, 30, (0, -50, 0), (("left hip", X, -1),)),
    "quadriceps": Bulge((112, 660, 75), 85, 24, (0, 70, 0), (("left hip", X, -1), ("left knee", X, -1))),
    "hamstring": Bulge((115, 630, -60), 75, 26, (0, 80, 0), (("left knee", X, 1),)),
    "kneecap": Bulge((125, 510, 62), 45, 20, (0, -20, 0), (("left knee", X, 1),)),
    "calf": Bulge((132, 330, -62), 65, 24, (0, 60, 0), (("left ankle", X, 1), ("left knee", X, 1))),
}


def generate(frames: int, vertices: int, seed: int) -> Capture:
    """The seed decides the motion, the cloth's movement and the failures. The person is always the same."""
    rng = np.random.default_rng(seed)
    rig, directions = mannequin(vertices)
    normals = torch.tensor(directions, dtype=torch.float32)

    bend = ndtr(_smooth_noise(rng, frames, len(NAMES), 3))  # uniform from 0 to 1, over each angle's range
    low, high = angle_ranges()
    rotations = rotation_matrices(torch.tensor(low + bend * (high - low), dtype=torch.float32))
    heights = muscles(rig.template, torch.tensor(bend, dtype=torch.float32))
    modes, amounts = _cloth(rig, normals), torch.tensor(_smooth_noise(rng, frames, CLOTH_MODES), dtype=torch.float32)

    posed = torch.empty(frames, len(normals), 3)
    for chunk in chunks(torch.arange(frames), rig):
        offsets = heights[chunk, :, None] * normals + torch.tensordot(amounts[chunk], modes, 1)
        noise = torch.from_numpy(rng.standard_normal(offsets.shape, dtype=np.float32))
        posed[chunk] = rig(rotations[chunk]).posed(offsets) + NOISE * noise
    valid = torch.ones(frames, dtype=torch.bool)
    valid[rng.choice(frames, round(FAILURES * frames), replace=False)] = False
    posed[~valid] = torch.nan
    return Capture(rig, rotations, posed, valid)


def _smooth_noise(rng: np.random.Generator, frames: int, *shape: int) -> np.ndarray:
    """Of unit variance."""
    white = rng.standard_normal((frames + 20, *shape))
    return gaussian_filter1d(white, SMOOTHING, axis=0)[10:-10] * (2 * SMOOTHING * np.pi**0.5) ** 0.5


def muscles(template: Tensor, bend: Tensor) -> Tensor:
    """Each vertex's rise along its normal, (frames, vertices)."""
    heights = torch.zeros(len(template), len(bend))
    for bulge in BULGES.values():
        for side, flip in (("left", np.ones(3)), ("right", MIRROR)):
            turns = [
                (bend[:, NAMES.index(joint.replace("left", side)), axis] - 0.5) * sign * (flip[X] if axis != X else 1)
                for joint, axis, sign in bulge.drivers
            ]
            tension = torch.sigmoid(10 * (torch.stack(turns).sum(0) / len(turns) ** 0.5 - 0.1))
            at, slide = (torch.tensor(flip * vector, dtype=torch.float32) for vector in (bulge.at, bulge.slide))
            near = (template - at).norm(dim=1) < 3 * bulge.radius + slide.norm()
            distances = torch.cdist(template[near] - at, tension[:, None] * slide)
            heights[near] += bulge.height * tension * torch.exp(-((distances / bulge.radius) ** 2))
    return heights.T


def clothed(rig: Rig) -> Tensor:
    """How far a shirt and trousers cover each vertex, from 0 to 1: (vertices, 1)."""
    return rig.weights[:, [not name.endswith(UNCLOTHED) for name in NAMES]].sum(1, keepdim=True)


def _cloth(rig: Rig, normals: Tensor) -> Tensor:
    """Waves over a shirt and trousers, (modes, vertices, 3). The weaker a mode, the shorter its wave."""
    rng = np.random.default_rng(0)
    covered = clothed(rig)
    modes = []
    for rank, wavelength in enumerate(np.geomspace(1200, 150, CLOTH_MODES), 1):
        heading, sway = torch.nn.functional.normalize(torch.tensor(rng.standard_normal((2, 3)), dtype=torch.float32))
        wave = torch.sin(2 * torch.pi * (rig.template @ heading / wavelength + rng.random()))
        mode = covered * wave[:, None] * (normals + sway / 2)
        modes.append(CLOTH / rank * mode / (mode.square().sum() / covered.sum()).sqrt())
    return torch.stack(modes)
