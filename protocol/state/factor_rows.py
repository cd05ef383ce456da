"""The public rows on which every peer measures the linear step's factors."""

from torch import Tensor

from protocol.state.shard_cache import ShardCache
from protocol.training.data.pages import VALIDATORS
from protocol.training.factors import sample_rows


async def factor_rows(shards: ShardCache, block: int, record: int) -> Tensor:
    """For the refresh at that record. `block` counts from the run's start, and picks the shards."""
    corpus = shards.corpus
    count = sample_rows(corpus.batch_size, corpus.sequence_length)
    pool, pages = corpus.shards_for(VALIDATORS, block), range(-(-count // corpus.batch_size))
    places = [place for page in pages for place in corpus.drawn(pool, "factors", record, page)]
    return await shards.rows(places[:count])
