"""One matrix, or one attention mask, over several devices of a machine."""

from sparsekit.sharding._front import shard
from sparsekit.sharding._operator import Pieces, ShardedOperator
from sparsekit.sharding._report import Shard

__all__ = ["Pieces", "Shard", "ShardedOperator", "shard"]
