"""The `retriever:` section. Importing it does not import torch."""

from pydantic import Field, PositiveFloat, PositiveInt

from sidmill.params.run import RunParams
from sidmill.params.section import Section

CUTOFFS = (5, 10)
HEAD_WIDTH = 64


class RetrieverParams(Section):
    epochs: PositiveInt = 16
    lr: PositiveFloat = 5e-3
    width: int = Field(default=128, ge=HEAD_WIDTH, le=4096, multiple_of=HEAD_WIDTH)
    layers: int = Field(default=2, ge=1, le=48)
    beam: int = Field(default=20, ge=max(CUTOFFS), le=1024)
    filter_seen: bool = True  # no method may recommend an item that is in the user's history
    random_ids: bool = False  # also train on random IDs, as a baseline, which doubles the cost


class RetrieverRun(RunParams):
    """What decides the retriever's weights. The stage derives it from `RetrieverParams`."""

    width: int
    layers: int
