"""Spare Triton's interpreter most of its time."""

from triton.runtime import interpreter

from sparsekit.kernels.cuda import tiles
from sparsekit.kernels.cuda.algebra import product
from sparsekit.kernels.cuda.csr.layout import HEIGHT
from sparsekit.kernels.cuda.launching import power_of_two
from sparsekit.kernels.cuda.multigrid import launch as multigrid
from sparsekit.kernels.cuda.tiles import AttentionTile, BlockTile, LaneTile


def patch_language_once():
    """It replaces all of `triton.language` anew for each launch, and for each call in a kernel.

    Nothing compiles in a process that interprets, so once is enough.
    """
    patch, patched = interpreter._patch_lang, set()

    def patch_for_new_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()  # Empty, so the end of a launch restores nothing.

    interpreter._patch_lang = patch_for_new_module


def use_large_tiles():
    """Its time goes by operations, whatever their size."""
    folding, sampling = tiles.folding_tile, tiles.sampling_lane_tile

    def folding_tile(k):
        panel = power_of_two(k, 1, 64)
        return folding(k) if k == 1 else LaneTile(512 // panel, panel, 1)

    tiles.folding_tile = folding_tile
    tiles.lane_tile = lambda k, _, split, __: LaneTile(HEIGHT, power_of_two(k, 1, 64), 2, 4 * split)
    tiles.sampling_lane_tile = lambda *sizes: LaneTile(HEIGHT, sampling(*sizes).panel, 32)
    tiles.strip_tile = lambda height, *_: BlockTile(power_of_two(height, 8, 128), 64, 1)
    tiles.attention_tiles = lambda block, *_: (AttentionTile(min(128, block), min(128, block)),) * 3
    tiles.chunk = lambda n: power_of_two(n, 1, 1 << 15)
    tiles.projection_tile = lambda *_: (1 << 15, 1, 3)
    multigrid._TILE, product._LANES = 1 << 16, 1 << 13
