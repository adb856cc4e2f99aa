"""An inverted-file index of byte vectors, and the loop that searches chosen clusters in full.

Distances are exact integers, taken for 4 queries and 16 vectors at a time as a matrix product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from atlasweave.runtime.kernels import kernel

_BLOCK = 16
_GROUP = 4
_FAR = 2**30
UNFILLED = _FAR << 32
"""The key of a place in a result that no vector has taken."""

_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))
_BYTES, _WORDS, _SUMS = map(ir.VectorType, (_INT8, _INT16, _INT32), (16, 16, 8), strict=False)


@dataclass(frozen=True, eq=False)
class InvertedFile:
    blocks: np.ndarray
    """Shape (blocks, pairs of columns, 16 vectors, 2)."""
    norms: np.ndarray
    rows: np.ndarray
    """Like `norms`, of shape (blocks, 16): the row that each vector came from."""
    starts: np.ndarray
    """Each cluster's first block, and then the end."""
    weights: np.ndarray

    @classmethod
    def of(
        cls, vectors: np.ndarray, weights: np.ndarray, order: np.ndarray, sizes: np.ndarray
    ) -> InvertedFile:
        """Cut the rows `order` into clusters of `sizes`. Only columns with `weights` count."""
        starts = np.append(0, np.cumsum(-(-sizes // _BLOCK)))
        blocks = np.zeros((starts[-1], -(-len(weights) // 2), _BLOCK, 2), np.uint8)
        norms = np.full((len(blocks), _BLOCK), _FAR + _FAR // 2, np.int32)
        rows = np.zeros(norms.shape, np.int32)
        places = np.arange(len(order)) + np.repeat(
            starts[:-1] * _BLOCK - sizes.cumsum() + sizes, sizes
        )
        rows.ravel()[places] = order
        _pack(vectors, weights, order, places, blocks, norms.ravel())
        return cls(blocks, norms, rows, starts, weights)

    @classmethod
    def single(cls, vectors: np.ndarray, weights: np.ndarray) -> InvertedFile:
        return cls.of(vectors, weights, np.arange(len(vectors)), np.array([len(vectors)]))

    def search(self, queries: np.ndarray, k: int, probes: np.ndarray | None = None) -> np.ndarray:
        """Each query's k least keys, `distance << 32 | row`, in order.

        `probes` of shape (queries, p) names the clusters to look in, likeliest first. By default
        it is all of them.
        """
        keys = np.full((len(queries), k), UNFILLED, np.int64)
        store = (self.blocks, self.norms, self.rows, self.weights)
        if probes is None:
            runs = np.append(np.arange(0, len(self.blocks), 64), len(self.blocks))
            spans = np.tile([0, len(queries)], (len(runs) - 1, 1))
            _scan(store, runs, spans, np.arange(len(queries), dtype=np.int32), queries, keys)
            return keys
        # The likeliest clusters go first, so that few vectors of the others enter a result.
        for part in np.split(probes, [2], axis=1):
            spans, query_ids = _invert(np.ascontiguousarray(part), len(self.starts) - 1)
            _scan(store, self.starts, spans, query_ids, queries, keys)
        return keys


def _has_avx2(context: Any) -> bool:
    return "+avx2" in context.codegen().magic_tuple()[2].split(",")


def _pick(builder: Any, vector: Any, places: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, _SUMS(list(places)))


def _spread(builder: Any, value: Any) -> Any:
    return _pick(builder, builder.insert_element(_SUMS(None), value, _INT32(0)), [0] * 8)


def _paired_products(context: Any, builder: Any, first: Any, second: Any) -> Any:
    """Multiply 16 words by 16, and add neighbours. LLVM does not find x86's instruction itself."""
    if _has_avx2(context):
        kind = ir.FunctionType(_SUMS, [_WORDS, _WORDS])
        multiply = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.pmadd.wd")
        return builder.call(multiply, [first, second])
    wide = ir.VectorType(_INT32, 16)
    products = builder.mul(builder.sext(first, wide), builder.sext(second, wide))
    return builder.add(*(_pick(builder, products, range(n, 16, 2)) for n in (0, 1)))


def _typed_block_scores(
    _: Any, blocks: Any, norms: Any, block: Any, group: Any, limits: Any, scores: Any
) -> Any:
    """Store norm - 2 * product for a group and a block; return a bit for each below its limit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block_at = arguments[2]
        blocks, norms, group, limits, scores = (
            context.make_array(signature.args[n])(context, builder, arguments[n])
            for n in (0, 1, 3, 4, 5)
        )
        pairs = builder.extract_value(blocks.shape, 1)

        def item(array: Any, kind: Any, offset: int, index: Any = None, stride: int = 0) -> Any:
            place = pairs.type(offset)
            if stride:
                place = builder.add(place, builder.mul(index, pairs.type(stride)))
            return builder.gep(builder.bitcast(array.data, kind.as_pointer()), [place])

        totals = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(2 * _GROUP)]
        with cgutils.for_range(builder, pairs) as loop:
            pair = builder.add(builder.mul(block_at, pairs), loop.index)
            for n, total in enumerate(totals):
                member, half = divmod(n, 2)
                stored = builder.load(item(blocks, _BYTES, half, pair, 2), align=1)
                asked = builder.load(item(group, _INT32, member, loop.index, _GROUP))
                words = builder.bitcast(_spread(builder, asked), _WORDS)
                terms = _paired_products(context, builder, builder.zext(stored, _WORDS), words)
                builder.store(builder.add(builder.load(total), terms), total)
        hits = _INT64(0)
        for n, total in enumerate(totals):
            member, half = divmod(n, 2)
            norm = builder.load(item(norms, _SUMS, half, block_at, 2), align=4)
            score = builder.sub(norm, builder.shl(builder.load(total), _SUMS([1] * 8)))
            builder.store(score, item(scores, _SUMS, n), align=4)
            limit = _spread(builder, builder.load(item(limits, _INT32, member)))
            bits = builder.bitcast(builder.icmp_signed("<", score, limit), _INT8)
            hits = builder.or_(hits, builder.shl(builder.zext(bits, _INT64), _INT64(8 * n)))
        return hits

    return types.int64(blocks, norms, types.intp, group, limits, scores), emit


_block_scores: Callable[..., int] = intrinsic(_typed_block_scores)
_lowest_bit: Callable[..., int] = trailing_zeros


@kernel
def _scan(
    store: tuple[np.ndarray, ...],
    starts: np.ndarray,
    spans: np.ndarray,
    query_ids: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
) -> None:
    blocks, norms, rows, weights = store
    k, pairs = keys.shape[1], blocks.shape[1]
    words = np.zeros((len(queries), 2 * pairs), np.int16)
    query_norms = np.empty(len(queries), np.int32)
    for query in range(len(queries)):
        norm = np.int32(0)
        for column in range(len(weights)):
            words[query, column] = weights[column] * queries[query, column]
            norm = np.int32(norm + words[query, column] * np.int32(queries[query, column]))
        query_norms[query] = norm
    paired = words.view(np.int32)
    group = np.zeros((pairs, _GROUP), np.int32)
    limits = np.empty(_GROUP, np.int32)
    scores = np.empty(_GROUP * _BLOCK, np.int32)
    for cluster in range(len(spans)):
        for first in range(spans[cluster, 0], spans[cluster, 1], _GROUP):
            limits[:] = -2 * _FAR
            for member in range(min(_GROUP, spans[cluster, 1] - first)):
                query = query_ids[first + member]
                limits[member] = (keys[query, k - 1] >> 32) - query_norms[query]
                for pair in range(pairs):
                    group[pair, member] = paired[query, pair]
            for block in range(starts[cluster], starts[cluster + 1]):
                hits = _block_scores(blocks, norms, block, group, limits, scores)
                while hits:
                    hit = np.uint64(_lowest_bit(hits))
                    hits &= hits - 1
                    slot = hit // np.uint64(_BLOCK)
                    if scores[hit] >= limits[slot]:
                        continue
                    at = np.uint64(query_ids[np.uint64(first) + slot])
                    row = rows[block, hit % np.uint64(_BLOCK)]
                    key = (scores[hit] + query_norms[at]) << 32 | row
                    before = 0
                    for place in range(k):  # an insertion without branches, which vectorises
                        held = keys[at, place]
                        keys[at, place] = max(before, min(key, held))
                        before = held
                    limits[slot] = (keys[at, k - 1] >> 32) - query_norms[at]


@kernel
def _invert(probes: np.ndarray, clusters: int) -> tuple[np.ndarray, np.ndarray]:
    """For each cluster, a span of the second result: the queries that probe it."""
    spans = np.zeros((clusters, 2), np.int64)
    for cluster in probes.ravel():
        spans[cluster, 1] += 1
    total = 0
    for cluster in range(clusters):
        count = spans[cluster, 1]
        spans[cluster, 0] = spans[cluster, 1] = total
        total += count
    query_ids = np.empty(total, np.int32)
    for query in range(len(probes)):
        for cluster in probes[query]:
            query_ids[spans[cluster, 1]] = query
            spans[cluster, 1] += 1
    return spans, query_ids


@kernel
def _pack(
    vectors: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    places: np.ndarray,
    blocks: np.ndarray,
    norms: np.ndarray,
) -> None:
    for n in range(len(order)):
        row, place = np.uint64(order[n]), np.uint64(places[n])
        block, lane = place // np.uint64(_BLOCK), place % np.uint64(_BLOCK)
        norm = np.int32(0)
        for column in range(len(weights)):
            value = vectors[row, column]
            norm = np.int32(norm + np.int32(weights[column] * value) * np.int32(value))
        norms[place] = norm
        for pair in range(len(weights) // 2):
            for side in range(2):
                blocks[block, pair, lane, side] = vectors[row, np.uint64(2 * pair + side)]
        if len(weights) % 2:
            blocks[block, -1, lane, 0] = vectors[row, len(weights) - 1]
