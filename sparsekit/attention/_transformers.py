"""Block-sparse attention as an attention implementation of Hugging Face's transformers."""

from collections.abc import Callable
from functools import lru_cache, wraps
from types import FunctionType
from typing import Any, Final, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsekit.kernels.masks import BandMask, TiledMask, from_intervals

from .._core.dense import eager
from .._core.extras import require
from . import _patterns
from ._attention import block_sparse_attention
from ._mask import BlockMask

_BLOCK: Final = 128

# The arguments by which a model asks for more than masked attention, and what each is.
_REFUSED: Final = {
    "dropout": "dropout (which eval(), or an attention dropout of 0 in the config, turns off)",
    "softcap": "soft capping of the scores",
    "position_bias": "bias on the scores",
    "head_mask": "mask of heads",
    "output_attentions": "attention weights to return",
    "indices": "keys chosen by index",
    "block_indices": "blocks chosen by index",
    "cache": "paged cache",
}


def register_with_transformers() -> None:
    """Let Hugging Face models take ``attn_implementation="sparsekit"``.

    Causal and bidirectional attention, sliding windows, padding, attention sinks, and dynamic and
    static caches give the numbers of ``"sdpa"``. A model that asks for dropout, a bias or soft
    capping, or that has attention of its own, raises `NotImplementedError`. To notice the last,
    this wraps ``PreTrainedModel.get_correct_attn_implementation``.

    Examples
    --------
    >>> import sparsekit as sk, transformers
    >>> sk.attention.register_with_transformers()
    >>> config = transformers.LlamaConfig(vocab_size=9, hidden_size=64, num_hidden_layers=1)
    >>> model = transformers.AutoModel.from_config(config, attn_implementation="sparsekit")
    """
    transformers = require("transformers")
    transformers.AttentionInterface.register("sparsekit", _attention)
    transformers.AttentionMaskInterface.register("sparsekit", _prepare_mask)
    model = transformers.PreTrainedModel
    model.get_correct_attn_implementation = _checked(model.get_correct_attn_implementation)


def _checked(choose: Callable[..., str]) -> Callable[..., str]:
    """Transformers lets any model take a registered name, even one that will never look it up."""

    def checked(model: Any, requested_attention: str | None, *others: Any, **named: Any) -> str:
        if requested_attention == "sparsekit" and not (
            model._supports_sdpa
            or model.is_backend_compatible()
            or model._can_set_attn_implementation()
        ):
            _refuse(f"{type(model).__name__} has attention of its own", "way into it")
        return choose(model, requested_attention, *others, **named)

    return choose if choose.__code__ is checked.__code__ else wraps(choose)(checked)


class _UnsupportedError(NotImplementedError, AttributeError):
    """Also what `hasattr` expects of a `_PreparedMask`."""


def _refuse(asked: str, lacking: str, error: type[Exception] = NotImplementedError) -> NoReturn:
    raise error(f"{asked}, and attn_implementation='sparsekit' has no {lacking}; use 'eager'")


class _PreparedMask:
    """A `BlockMask` on its way through a model, which must not take it for a tensor."""

    ndim = 4

    def __init__(self, mask: BlockMask) -> None:
        self.mask, self.shape = mask, (mask.batch, mask.heads, *mask.shape)

    def contiguous(self) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"the model reads attention_mask.{name}", "dense mask", _UnsupportedError)

    @classmethod
    def __torch_function__(cls, *given: Any, **named: Any) -> NoReturn:
        _refuse("the model computes with attention_mask", "dense mask")

    __getitem__ = __invert__ = __add__ = __mul__ = __rsub__ = __torch_function__


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, what in _REFUSED.items():
        given = options.get(name)
        if given is not None and (not isinstance(given, int | float) or given):
            _refuse(f"{type(module).__name__} passes {name}", what)
    shape = query.shape[2], key.shape[2]
    if isinstance(attention_mask, _PreparedMask):
        mask = attention_mask.mask
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", None) if is_causal is None else is_causal
        if is_causal is None:  # SDPA would take it for causal, and eager attention would not.
            _refuse(f"{type(module).__name__} has neither a mask nor is_causal", "way to tell")
        mask = _band(shape, -shape[0], 1 if is_causal and shape[0] > 1 else shape[1])
    else:
        mask = _from_tensor(attention_mask, shape)
    if (bounds := options.get("cu_seq_lens_q")) is not None:
        mask = _packed(mask, tuple(bounds.diff().tolist()))
    out, lse = block_sparse_attention(query, key, value, mask, scale=scaling, return_lse=True)
    if (sinks := options.get("s_aux", options.get("sinks"))) is not None:
        out = (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _prepare_mask(attention_mask: Any = None, **arguments: Any) -> _PreparedMask:
    """With a static cache, `generate` prepares the mask, and the model then hands it back."""
    if isinstance(attention_mask, _PreparedMask):
        return attention_mask
    return _PreparedMask(_build_mask(attention_mask, arguments))


@eager
def _build_mask(padding: Tensor | None, arguments: dict[str, Any]) -> BlockMask:
    queries, keys = shape = int(arguments["q_length"]), int(arguments["kv_length"])
    first_key = int(arguments.get("kv_offset", 0))
    own = int(arguments.get("q_offset", 0)) - first_key
    reach = _reach(arguments["mask_function"], arguments.get("local_size"))
    if reach is None:
        never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sdpa_mask = require("transformers.masking_utils").sdpa_mask
        return BlockMask.from_dense(sdpa_mask(attention_mask=padding, **arguments | never_skip))
    before, after = reach
    start = -queries if before is None else own - before
    stop = keys if after is None else own + after + 1
    # Keys that no query reaches, such as a static cache's free places, need no mask of their own.
    reached = slice(max(start, 0), max(min(stop + queries - 1, keys), 0))
    if padding is not None:
        present = np.zeros((len(padding), keys), bool)
        given = padding[:, first_key : first_key + keys].numpy(force=True)
        present[:, : given.shape[1]] = given
        if not present[:, reached].all():
            items = [_within(BandMask(shape, _BLOCK, start, stop), row) for row in present]
            return BlockMask(_patterns.stacked(items), len(items))
    return _band(shape, start, stop)


def _reach(rule: Callable[..., Any], window: int | None) -> tuple[int | None, int | None] | None:
    """How many keys a query keeps before and after its own, if `rule` is one that is known."""
    rules = require("transformers.masking_utils")
    known: dict[Any, tuple[int | None, int | None]] = {
        rules.causal_mask_function: (None, 0),
        rules.bidirectional_mask_function: (None, None),
    }
    if window is not None:
        known[rules.sliding_window_causal_mask_function(window)] = window - 1, 0
        known[rules.sliding_window_bidirectional_mask_function(window)] = window, window
    return next((reach for each, reach in known.items() if _are_equal(rule, each)), None)


def _are_equal(given: Any, known: Any) -> bool:
    """Whether two closures have the same code, over equal numbers and closures."""
    if type(given) is not type(known):
        return False
    if isinstance(known, FunctionType):
        cells = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (given, known))
        return given.__code__ is known.__code__ and _are_equal(*cells)
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_are_equal, given, known))
    return bool(given == known)


def _within(band: BandMask, present: NDArray[np.bool_]) -> TiledMask:
    """The band, less the keys that are padding."""
    keys = np.flatnonzero(present)
    first, last = (keys[0], keys[-1] + 1) if len(keys) else (0, 0)
    own = np.arange(band.shape[0])
    starts, stops = ((own + bound).clip(first, last) for bound in (band.start, band.stop))
    run = from_intervals(band.shape, _BLOCK, starts, stops)
    if len(keys) == last - first:
        return run
    columns = _patterns.rows_and_columns(band.shape, _BLOCK, keys[:0], keys)
    return _patterns.combined(run, columns, np.bitwise_and)


@eager
@lru_cache(8)
def _band(shape: tuple[int, int], start: int, stop: int) -> BlockMask:
    """Kept, so that steps of training with one length share their schedules."""
    return BlockMask(BandMask(shape, _BLOCK, start, stop))


@eager
@lru_cache(2)
def _packed(mask: BlockMask, lengths: tuple[int, ...]) -> BlockMask:
    """Kept for the next layer, and a model may have two kinds."""
    if mask.shape != (sum(lengths),) * 2:
        _refuse("cu_seq_lens_q is given", "packing across batch items or after a cache")
    return mask & BlockMask.documents(lengths)


@eager
def _from_tensor(mask: Tensor, shape: tuple[int, int]) -> BlockMask:
    """A tensor as SDPA takes it: booleans, or 0 for what is kept and the least float."""
    if mask.is_floating_point():
        kept = mask == 0
        # A learnt bias may well start at zero, and would then stay there.
        if mask.requires_grad or not (kept | (mask <= torch.finfo(mask.dtype).min)).all():
            _refuse("attention_mask is learnt, or is not all 0 and -inf", "bias on the scores")
        mask = kept
    return BlockMask.from_dense(mask.expand(*mask.shape[:-2], *shape))
