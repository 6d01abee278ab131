"""The `retriever:` and `recommender:` sections. Importing them does not import torch."""

from pydantic import Field, PositiveFloat, PositiveInt

from sidmill.params.run import RunParams
from sidmill.params.section import Section

CUTOFFS = (5, 10)
HEAD_WIDTH = 64


class NetworkParams(Section):
    epochs: PositiveInt = 16
    lr: PositiveFloat = 5e-3
    width: int = Field(default=128, ge=HEAD_WIDTH, le=4096, multiple_of=HEAD_WIDTH)
    layers: int = Field(default=2, ge=1, le=48)
    beam: int = Field(default=20, ge=max(CUTOFFS), le=1024)
    filter_seen: bool = True  # no method may recommend an item that is in the user's history


class RetrieverParams(NetworkParams):
    """The retriever that judges IDs."""

    random_ids: bool = False  # also train on random IDs, as a baseline, which doubles the cost


class RecommenderParams(NetworkParams):
    """The recommender that is kept. Its retriever is one source among four, so it can be smaller."""

    epochs: PositiveInt = 10
    lr: PositiveFloat = 1e-2
    width: int = Field(default=64, ge=HEAD_WIDTH, le=4096, multiple_of=HEAD_WIDTH)
    layers: int = Field(default=1, ge=1, le=48)
    new_item_boost: PositiveFloat = 2.5  # times the odds of an item that was added after training


class RetrieverRun(RunParams):
    """What decides the retriever's weights. The stage derives it from `NetworkParams`."""

    width: int
    layers: int
