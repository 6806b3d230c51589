"""The Hopper kernel for batches of matrix products whose results are symmetric.

It computes the tiles on and below the diagonal, and stores each on both sides of it. Two blocks
share a 256 by 256 tile and the loads of its right operand. In each block, one warpgroup loads
and two multiply, 64 rows each. A finished tile waits in registers, and is stored while the
next one is being multiplied.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from optax_fused._backends.gpu.launches import PRODUCT_TILE as TILE

#: The side of a *piece*: a warpgroup's rows, the depth of one load, and what one store takes.
_PIECE = 64
_PIECES = TILE // _PIECE
_STAGES, _BLOCKS, _WORKERS = 4, 2, 2
_SWIZZLED = (plgpu.TilingTransform((8, _PIECE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


class _Shared(NamedTuple):
    """A block's shared memory: a ring of loads, and two pieces on their way out for each worker."""

    left: Any
    right: Any
    outgoing: Any
    loaded: Any
    consumed: Any


class _Tile(NamedTuple):
    matrix: Array
    #: This block's first row and the tile's first column, in pieces.
    row: Array
    column: Array


#: A tile, and a worker's pieces of it.
_Result = tuple[_Tile, list[Array]]


def _tile(number: Array, bands: int) -> _Tile:
    """Tiles are numbered row by row through the lower triangle of each matrix."""
    count = bands * (bands + 1) // 2
    within, band = lax.rem(number, count), jnp.int32(0)
    for later in range(1, bands):
        band += (within >= later * (later + 1) // 2).astype(jnp.int32)
    row = band * _PIECES + lax.axis_index("block") * _WORKERS
    return _Tile(lax.div(number, count), row, (within - (band * (band + 1) >> 1)) * _PIECES)


def _span(first: Any, pieces: int = 1) -> Any:
    return pl.ds(first * _PIECE, pieces * _PIECE)


def _load(a: Any, b: Any, tall: bool, shared: _Shared, tile: _Tile, k: Array, slot: Array) -> None:
    def window(ref: Any, across: Any) -> Any:
        return ref.at[tile.matrix, *((_span(k), across) if tall else (across, _span(k)))]

    loaded = shared.loaded.at[slot]
    for worker in range(_WORKERS):
        rows = window(a, _span(tile.row + worker))
        plgpu.copy_gmem_to_smem(rows, shared.left.at[slot, worker], loaded)
    columns = window(b, _span(tile.column, _PIECES))
    plgpu.copy_gmem_to_smem(columns, shared.right.at[slot], loaded, collective_axes="block")


def _store(out: Any, shared: _Shared, tile: _Tile, part: Array, piece: Array) -> None:
    """Stores a piece that is on or below the diagonal, and its mirror image."""
    worker = lax.axis_index("warpgroup")
    row, column = tile.row + worker, tile.column + part
    straight, mirrored = (shared.outgoing.at[worker, side] for side in (0, 1))

    @pl.when(column <= row)
    def _() -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        straight[...] = piece
        mirrored.T[...] = piece
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(straight, out.at[tile.matrix, _span(row), _span(column)])
        mirror = out.at[tile.matrix, _span(column), _span(row)]
        pl.when(column < row)(lambda: plgpu.copy_smem_to_gmem(mirrored, mirror))


def _multiply(
    out: Any, weights: Any, tall: bool, steps: int, shared: _Shared, tile: _Tile, waiting: _Result
) -> _Result:
    """One worker's rows of a tile. On the way, it stores those of the last tile."""
    worker, (last, pieces) = lax.axis_index("warpgroup"), waiting
    keeps, weight = weights[0].astype(out.dtype), weights[1]

    def accumulate(total: Any) -> list[Array]:
        def step(k: Array, pieces: list[Array]) -> list[Array]:
            slot = k & (_STAGES - 1)
            left, right = shared.left.at[slot, worker], shared.right.at[slot]
            plgpu.barrier_wait(shared.loaded.at[slot])
            plgpu.wgmma(total, *((left.T, right) if tall else (left, right.T)))
            plgpu.wgmma_wait(1)
            before = shared.consumed.at[(k - 1) & (_STAGES - 1)]
            pl.when(k > 0)(lambda: plgpu.barrier_arrive(before))

            # The tile of `a` that is to be added passes through the ring anyway, at the tile's
            # own columns. Each piece of it takes the registers of one that has been stored.
            def exchange() -> list[Array]:
                _store(out, shared, last, k - tile.column, pieces[0])
                return [*pieces[1:], plgpu.layout_cast(left[...], plgpu.Layout.WGMMA) * keeps]

            is_own = (k >= tile.column) & (k < tile.column + _PIECES)
            return lax.cond(is_own, exchange, lambda: pieces)  # type: ignore[no-any-return]

        addends, whole = lax.fori_loop(0, steps, step, pieces), total[...]
        plgpu.barrier_arrive(shared.consumed.at[_STAGES - 1])
        return [
            (whole[:, i : i + _PIECE] * weight + addend.astype(whole.dtype)).astype(out.dtype)
            for i, addend in zip(range(0, TILE, _PIECE), addends, strict=True)
        ]

    return tile, pl.run_scoped(accumulate, plgpu.ACC((_PIECE, TILE), jnp.float32))


@functools.partial(jax.jit, static_argnames=("tall", "processors", "interpret"))
def product(
    a: Array, b: Array, weights: Array, *, tall: bool, processors: int, interpret: bool
) -> Array:
    """`weights[0] * a + weights[1] * a @ b.mT`, or the same for `a.mT @ b` if `tall`.

    The sides are multiples of `TILE`. The first weight is 0 or 1, and 1 only if `a` is square
    and not `tall`.
    """
    count, (side, depth) = len(a), a.shape[:0:-1] if tall else a.shape[1:]
    bands, steps = side // TILE, depth // _PIECE
    tiles = count * bands * (bands + 1) // 2
    clusters = min(processors // _BLOCKS, tiles)

    def symmetric_product(a: Any, b: Any, weights: Any, out: Any, *scratch: Any) -> None:
        shared, cluster = _Shared(*scratch), lax.axis_index("cluster")
        turns = lax.div(tiles - cluster + clusters - 1, clusters)

        def loader() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                tile = _tile(turn * clusters + cluster, bands)

                @pl.loop(0, steps)
                def _(k: Array) -> None:
                    slot = k & (_STAGES - 1)
                    is_reused = (turn > 0) | (k >= _STAGES)
                    pl.when(is_reused)(lambda: plgpu.barrier_wait(shared.consumed.at[slot]))
                    _load(a, b, tall, shared, tile, k, slot)

            # The other block may still signal to this one, which must outlive that.
            pl.loop(0, _STAGES)(lambda slot: plgpu.barrier_wait(shared.consumed.at[slot]))

        def worker() -> None:
            plgpu.set_max_registers(232, action="increase")
            values = weights[0], weights[1]

            def turn(number: Array, waiting: _Result) -> _Result:
                tile = _tile(number * clusters + cluster, bands)
                return _multiply(out, values, tall, steps, shared, tile, waiting)

            def flush(part: Array, pieces: list[Array]) -> list[Array]:
                _store(out, shared, last, part, pieces[0])
                return [*pieces[1:], pieces[0]]

            # Nothing is stored of a tile above the diagonal.
            nowhere = _Tile(*map(jnp.int32, (0, 0, _PIECES)))
            blank = plgpu.layout_cast(jnp.zeros((_PIECE, _PIECE), out.dtype), plgpu.Layout.WGMMA)
            last, pieces = lax.fori_loop(0, turns, turn, (nowhere, [blank] * _PIECES))
            lax.fori_loop(0, _PIECES, flush, pieces)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(lax.axis_index("warpgroup") < _WORKERS, worker, loader)

    def buffers(*shape: int) -> Any:
        return plgpu.SMEM(shape, a.dtype, transforms=_SWIZZLED)

    shared = _Shared(
        left=buffers(_STAGES, _WORKERS, _PIECE, _PIECE),
        right=buffers(_STAGES, *((_PIECE, TILE) if tall else (TILE, _PIECE))),
        outgoing=buffers(_WORKERS, 2, _PIECE, _PIECE),
        loaded=plgpu.Barrier(num_arrivals=_WORKERS + 1, num_barriers=_STAGES),
        consumed=plgpu.ClusterBarrier(
            collective_axes=("block",), num_arrivals=_WORKERS, num_barriers=_STAGES
        ),
    )
    kernel = plgpu.kernel(
        symmetric_product,
        out_type=jax.ShapeDtypeStruct((count, side, side), a.dtype),
        scratch_types=list(shared),
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(_BLOCKS,),
        cluster_names=("block",),
        num_threads=_WORKERS + 1,
        thread_name="warpgroup",
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with jax.enable_x64(False):
        return kernel(a, b, weights)  # type: ignore[no-any-return]
