"""The `recommender:` section. Importing it does not import torch."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sidmill.params.run import RunParams
from sidmill.params.section import Section

CUTOFFS = (5, 10)
HEAD_WIDTH = 64

Width = Annotated[int, Field(ge=HEAD_WIDTH, le=4096, multiple_of=HEAD_WIDTH)]
Layers = Annotated[int, Field(ge=1, le=48)]


class NetworkParams(Section):
    epochs: PositiveInt = 10
    lr: PositiveFloat = 1e-2
    width: Width = 64
    layers: Layers = 1
    beam: int = Field(default=20, ge=max(CUTOFFS), le=1024)
    filter_seen: bool = False  # leave out a history's own items, unless a request says otherwise


class ModelParams(NetworkParams):
    """The params that a model stores."""

    @classmethod
    def from_section(cls, section: NetworkParams) -> Self:
        return cls(**section.model_dump(include=set(cls.model_fields)))


class AuditParams(NetworkParams):
    """For judging IDs. The retriever is then the only source, so it is larger."""

    epochs: PositiveInt = 16
    lr: PositiveFloat = 7e-3
    width: Width = 128
    layers: Layers = 2
    filter_seen: bool = True  # no method may recommend an item of the history
    seeds: tuple[NonNegativeInt, ...] = ()  # dvc.yaml has a recommend stage for each
    random_ids: bool = False  # also train on random IDs, as a baseline, which doubles the cost


class RecommenderParams(ModelParams):
    keep: bool = False  # train a recommender with each release, and promote the two as one
    audit: AuditParams = AuditParams()


class RetrieverRun(RunParams):
    """What decides the retriever's weights. Training derives it from `NetworkParams`."""

    width: int
    layers: int
