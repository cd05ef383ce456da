"""The public rows on which every peer measures the linear step's factors."""

from torch import Tensor

from protocol.state.shard_cache import ShardCache
from protocol.training.data.pages import VALIDATORS
from protocol.training.factors import sample_rows

FRESH_SAMPLES = 2
"""A fresh start has no earlier samples to lean on, and takes so many at once."""


async def factor_rows(shards: ShardCache, block: int, record: int, *, fresh: bool) -> Tensor:
    """For the refresh at that record. `block` counts from the run's start, and picks the shards."""
    corpus = shards.corpus
    count = sample_rows(corpus.batch_size, corpus.sequence_length) * (FRESH_SAMPLES if fresh else 1)
    pool, pages = corpus.shards_for(VALIDATORS, block), range(-(-count // corpus.batch_size))
    places = [place for page in pages for place in corpus.drawn(pool, "factors", record, page)]
    return await shards.rows(places[:count])
