"""An LSTM encodes each agent, graph attention mixes them, and an LSTM decodes the target's path. An MLP spreads
several futures around that path, each with a probability.

The network works in the target's own frame, in which y is its heading.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.recipes.trajectory.params import ModelParams
from sidmill.recipes.trajectory.tracks import Layout


class Forecast(NamedTuple):
    path: Tensor  # (window, future, 2): the one with the least expected error
    futures: Tensor  # (window, futures, future, 2)
    probabilities: Tensor  # (window, futures): that each future is the one that ends nearest to the truth


def heading(history: Tensor, layout: Layout) -> Tensor:
    """Unit vectors (window, 2) along the last step. If the agent has just stopped, along its whole history."""
    ahead = history.new_tensor([0.0, 1.0])
    if layout.on_road:
        return ahead.expand(len(history), 2)
    step = history[:, -1] - history[:, -2] + 0.01 * (history[:, -1] - history[:, 0])
    length = step.norm(dim=1, keepdim=True)
    return torch.where(length > 1e-6, step / length.clamp(min=1e-6), ahead)


def to_own(vectors: Tensor, forward: Tensor) -> Tensor:
    """Turn `vectors` (window, ..., 2) so that `forward` (window, 2) becomes (0, 1)."""
    sine, cosine = forward.view(-1, *[1] * (vectors.ndim - 2), 2).unbind(-1)
    x, y = vectors.unbind(-1)
    return torch.stack([x * cosine - y * sine, x * sine + y * cosine], -1)


def to_world(vectors: Tensor, forward: Tensor) -> Tensor:
    return to_own(vectors, forward * forward.new_tensor([-1.0, 1.0]))


def constant_velocity(history: Tensor, steps: int, span: int = 1, damping: float = 1.0) -> Tensor:
    """Go on at the mean velocity of the last `span` steps, times `damping` anew at each step."""
    velocity = (history[:, -1] - history[:, -1 - span]) / span
    travelled = (damping ** torch.arange(1, steps + 1, device=history.device)).cumsum(0)
    return history[:, -1:] + travelled[:, None] * velocity[:, None]


BLOCK = 128  # windows predicted at once, which stay in the cache
SLOPE = 0.2
ACCELERATION_GAIN = 20  # changes of velocity are about this many times smaller than velocities


class GraphAttention(nn.Module):
    """The layer of Veličković et al., dense and masked. Its heads are joined side by side."""

    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, heads * head_width, bias=False)
        self.receiver = nn.Parameter(torch.randn(heads, head_width) / head_width**0.5)
        self.sender = nn.Parameter(torch.randn(heads, head_width) / head_width**0.5)
        self.bias = nn.Parameter(torch.zeros(heads * head_width))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """`edges[graph, i, j]` lets node i attend to node j. Each row needs an edge, and gives a row of the result."""
        heads, receivers = len(self.sender), edges.shape[1]
        values = self.project(nodes).unflatten(2, (heads, -1))  # graph, node, head, width
        receiving = (values[:, :receivers] * self.receiver).sum(3)
        sending = (values * self.sender).sum(3)
        scores = functional.leaky_relu(receiving[:, :, None] + sending[:, None], SLOPE)  # graph, i, j, head
        attention = scores.masked_fill(~edges[..., None], -torch.inf).softmax(2)
        return torch.einsum("gijh,gjhw->gihw", attention, values).flatten(2) + self.bias


def star(present: Tensor) -> Tensor:
    """Edges both ways between agent 0 and each agent that is `present`, and from every agent to itself."""
    edges = torch.eye(present.shape[1], dtype=torch.bool, device=present.device).repeat(len(present), 1, 1)
    edges[:, 0] = edges[:, :, 0] = present
    return edges


class Futures(nn.Module):
    """Each future leaves the single path along a Bézier curve. They start as a random cloud of straight lines."""

    curves: Tensor
    WIDTH, DEGREE = 128, 3

    def __init__(self, context: int, count: int, layout: Layout) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(context, self.WIDTH), nn.Linear(self.WIDTH, count * (2 * self.DEGREE + 1))
        time = torch.arange(1, layout.future + 1)[:, None] / layout.future
        curves = torch.hstack([3 * time * (1 - time) ** 2, 3 * time**2 * (1 - time), time**3])
        self.register_buffer("curves", curves * layout.pace * layout.future / 5, persistent=False)
        ends = torch.randn(count, 1, 2) * (min(layout.weights) / torch.tensor(layout.weights)).sqrt() / 2
        self.start = nn.Parameter(ends * torch.tensor([[0.1], [0.5], [1.0]]))
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, context: Tensor, speed: Tensor) -> tuple[Tensor, Tensor]:
        """Offsets from the path, and their probabilities. `speed` is in usual steps."""
        out = self.out(functional.leaky_relu(self.hidden(context), SLOPE)).float().unflatten(1, (len(self.start), -1))
        controls = (self.start + out[..., 1:].unflatten(2, (-1, 2))) * (0.3 + 0.7 * speed[:, None, None, None])
        return torch.einsum("tc,wfcx->wftx", self.curves, controls).float(), out[..., 0].softmax(1)


class Lanes(nn.Module):
    """What the lanes add to three of the network's layers. That is nothing before training, or for an unknown lane."""

    NUMBERED = 16  # the lanes from 0 that are told apart by their number

    def __init__(self, embedding: int, node: int, context: int) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros(embedding))
        self.relative = nn.Parameter(torch.zeros(3, node))
        self.own = nn.Parameter(torch.zeros(self.NUMBERED, context))

    def forward(self, lanes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `lanes` (window, agent, time): for each step of each agent, for each agent, and for the target."""
        now, numbers = lanes[:, :, -1:], torch.arange(self.NUMBERED, device=lanes.device)
        changed = (lanes[:, :, :-1] - now).nan_to_num().sign()
        beside = (now - now[:, :1]).clamp(-1, 1) == numbers[:3] - 1
        return (
            changed[..., None] * self.change,
            beside.float() @ self.relative,
            (now[:, 0] == numbers).float() @ self.own,
        )


class Network(nn.Module):
    def __init__(self, params: ModelParams, layout: Layout) -> None:
        super().__init__()
        self.layout, mixed = layout, params.heads * params.head_width
        self.embed = nn.Linear(4, params.embedding)
        self.encoder = nn.LSTM(params.embedding, params.encoder)
        self.graph = nn.ModuleList(
            GraphAttention(mixed, params.heads, params.head_width) for _ in range(params.graph_layers)
        )
        if self.graph:
            self.node = nn.Linear(params.encoder + 8, mixed)
        self.context = nn.Linear(params.encoder + (mixed if self.graph else 0), params.encoder)
        self.decoder = nn.LSTM(2 * params.encoder, params.decoder)
        self.out = nn.Linear(params.decoder, 2)
        nn.init.zeros_(self.out.weight)  # so training starts from constant velocity
        nn.init.zeros_(self.out.bias)
        self.futures = Futures(2 * params.encoder, params.futures, layout) if params.futures else None
        self.lanes = Lanes(params.embedding, mixed, params.encoder) if layout.on_road else None

    def forward(self, histories: Tensor) -> Forecast:
        """For agent 0 of `histories` (window, agent, time, 2), in which NaN is unseen. A third column is the lane."""
        histories = histories if self.graph else histories[:, :1]
        step_lane, agent_lane, own_lane = (
            self.lanes(histories[..., 2]) if self.lanes and histories.shape[3] > 2 else (0, 0, 0)
        )
        target = histories[:, 0, :, :2]
        forward = heading(target, self.layout)
        tracks = to_own(histories[..., :2] - target[:, None, -1:], forward)
        steps = tracks.diff(dim=2) / self.layout.pace
        velocity = steps[:, :, -1].nan_to_num()
        change = (steps - velocity[:, :, None]).nan_to_num()  # an unseen step is taken to equal the last one
        moves = torch.cat([velocity[:, :, None] + change, _symlog(ACCELERATION_GAIN * change)], 3)

        embedded = functional.leaky_relu(self.embed(moves) + step_lane, SLOPE).flatten(0, 1).transpose(0, 1)
        states = _run_lstm(self.encoder, embedded)[-1].unflatten(0, tracks.shape[:2])
        own = context = states[:, 0]
        if self.graph:
            context = torch.cat([own, self._attend(states, tracks[:, :, -1], velocity, agent_lane)], 1)
        context = torch.cat([own, functional.leaky_relu(self.context(context) + own_lane, SLOPE)], 1)
        decoded = _run_lstm(self.decoder, context.expand(self.layout.future, -1, -1))
        residual = self.layout.pace * self.out(decoded).float().cumsum(0).transpose(0, 1)
        path = constant_velocity(target, self.layout.future) + to_world(residual, forward)
        if self.futures is None:
            return Forecast(path, path[:, None][:, :0], path[:, :0, 0])
        offsets, probabilities = self.futures(context, velocity[:, 0].norm(dim=1))
        return Forecast(path, path.detach()[:, None] + to_world(offsets, forward), probabilities)

    def _attend(self, states: Tensor, places: Tensor, velocity: Tensor, lane: Tensor | int) -> Tensor:
        """The graph layers' output for the target. Nodes also get their position and velocity relative to it."""
        edges = star(~places.isnan().any(2))
        places = places.nan_to_num() / places.new_tensor(self.layout.spacing)
        relative_velocity = velocity - velocity[:, :1]
        apart = torch.stack([places.norm(dim=2), relative_velocity.norm(dim=2)], 2)
        relation = torch.cat(
            [_symlog(2 * places), _symlog(4 * relative_velocity), relative_velocity, 3 * (-2 * apart).exp()], 2
        )
        nodes = functional.leaky_relu(self.node(torch.cat([states, relation], 2)) + lane, SLOPE)
        for layer in self.graph[:-1]:
            nodes = nodes + functional.leaky_relu(layer(nodes, edges), SLOPE)
        return functional.leaky_relu(self.graph[-1](nodes, edges[:, :1]), SLOPE)[:, 0]

    @torch.no_grad()
    def predict(self, histories: Tensor, mirror: bool) -> Forecast:
        """On the CPU, for any number of windows, and with the likeliest future first.

        `mirror` averages each single path with that of its mirror image.
        """
        blocks = (self(block.to(next(self.parameters()).device)) for block in histories.split(BLOCK))
        path, futures, probabilities = (torch.cat(each).cpu() for each in zip(*blocks, strict=True))
        if mirror and not self.layout.on_road:
            flip = histories.new_tensor([-1.0, 1.0])
            path = (path + flip * self.predict(flip * histories, False).path) / 2
        probabilities, order = probabilities.sort(descending=True, stable=True)
        return Forecast(path, futures[torch.arange(len(order))[:, None], order], probabilities)


def _run_lstm(lstm: nn.LSTM, inputs: Tensor) -> Tensor:
    """Always in float32: under autocast, oneDNN refuses to train an LSTM on some processors."""
    with torch.autocast(inputs.device.type, enabled=False):
        return lstm(inputs.float())[0]


def _symlog(values: Tensor) -> Tensor:
    """Linear near 0 and logarithmic beyond, so that both millimetres and metres can be told apart."""
    return values.sign() * values.abs().log1p()
