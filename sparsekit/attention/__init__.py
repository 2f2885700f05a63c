"""Block-sparse attention, on torch tensors of shape (batch, heads, length, head_dim)."""

from sparsekit._extras import require

require("torch")

from sparsekit.attention._attention import block_sparse_attention
from sparsekit.attention._mask import BlockMask
from sparsekit.attention._sampled import mm_to_sparse

__all__ = ["BlockMask", "block_sparse_attention", "mm_to_sparse"]
