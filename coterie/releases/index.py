"""The FAISS index that returns candidate neighbours. Callers rescore the candidates exactly.

A small table gets a flat index, and a larger one an inverted file (IVF) with quantised codes.
Matrix products use NumPy: the BLAS in the FAISS wheel does not recognise newer processors, and
takes four times as long on them.
"""

import math
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
from faiss.contrib.ivf_tools import add_preassigned

from coterie.common.kmeans import fit_spherical_kmeans
from coterie.common.types import FloatArray, IntArray

MAX_FLAT_INDEX_SIZE = 4_000  # users; up to this size a full scan is as fast as any index
SINGLE_THREAD_FAST_SCAN = 11  # FAISS's `implem` that handles one query at a time, without threads
TARGET_RECALL = 0.96  # recall@10; 0.01 above the documented value, for sampling error
RECALL_QUERY_COUNT = 1_000
RECALL_K = 11  # the query's own row and its ten nearest neighbours
CANDIDATES_PER_NEIGHBOUR = 2  # the index only approximates scores
LISTS_PER_SQRT_USER = 1.5  # balances the cost of selecting lists against that of scanning them
KMEANS_POINTS_PER_LIST, KMEANS_ITERATIONS = 40, 6
CODEC_TRAINING_SIZE = 8_000  # users
CHUNK_ROWS = 2_048  # per matrix product, so that the result fits in the CPU cache


class NeighbourIndex:
    def __init__(self, faiss_index: Any) -> None:
        self._index = faiss_index

    @classmethod
    def build(cls, embeddings: FloatArray, seed: int) -> tuple[Self, float]:
        """Return an index of `embeddings` [users, width], and its measured recall@10."""
        user_count, width = embeddings.shape
        if user_count <= MAX_FLAT_INDEX_SIZE:
            flat_index = faiss.IndexFlatIP(width)
            flat_index.add(np.ascontiguousarray(embeddings))
            return cls(flat_index), 1.0
        list_count = min(
            round(LISTS_PER_SQRT_USER * math.sqrt(user_count)), user_count // KMEANS_POINTS_PER_LIST
        )
        rng = np.random.default_rng(seed)
        sample_rows = rng.choice(user_count, list_count * KMEANS_POINTS_PER_LIST, replace=False)
        centroids = fit_spherical_kmeans(embeddings[sample_rows], list_count, KMEANS_ITERATIONS)
        list_ids = _assign_to_centroids(embeddings, centroids)
        evaluator = _RecallEvaluator(
            embeddings, rng.choice(user_count, RECALL_QUERY_COUNT, replace=False)
        )
        codec_sample = embeddings[sample_rows[:CODEC_TRAINING_SIZE]]

        # 4 bits per two dimensions are several times faster to scan than 8 bits per dimension.
        if width % 2 == 0:
            codec = f"PQ{width // 2}x4np"
            index = cls(
                _convert_to_fast_scan(
                    _build_ivf_index(codec, centroids, codec_sample, embeddings, list_ids)
                )
            )
            if (recall := index._calibrate_probes(evaluator)) >= TARGET_RECALL:
                return index, recall
        index = cls(_build_ivf_index("SQ8", centroids, codec_sample, embeddings, list_ids))
        return index, index._calibrate_probes(evaluator)

    @classmethod
    def load(cls, path: Path, *, memory_map: bool = True) -> Self:
        """Open the index at `path`. If `mapped`, it is memory-mapped and must not be modified."""
        return cls(faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC if memory_map else 0))

    def save(self, path: Path) -> None:
        faiss.write_index(self._index, str(path))

    def assign_lists(self, embeddings: FloatArray) -> IntArray:
        """Return the inverted list [users] of each embedding, or zeros for a flat index."""
        if isinstance(self._index, faiss.IndexFlat):
            return np.zeros(len(embeddings), np.int64)
        return _assign_to_centroids(embeddings, self._index.quantizer.reconstruct_n())

    def build_with_same_centroids(
        self, embeddings: FloatArray, list_ids: IntArray
    ) -> "NeighbourIndex":
        """Index other `embeddings`, reusing the centroids and `nprobe` to skip training.

        `list_ids` [users] comes from `assign_lists`. A flat index has nothing to reuse.
        """
        if isinstance(self._index, faiss.IndexFlat):
            return NeighbourIndex.build(embeddings, seed=0)[0]
        centroids = self._index.quantizer.reconstruct_n()
        ivf_index = _build_ivf_index("SQfp16", centroids, embeddings[:1], embeddings, list_ids)
        ivf_index.nprobe = self._index.nprobe
        return NeighbourIndex(ivf_index)

    def search_candidates(self, queries: FloatArray, k: int) -> IntArray:
        """Return rows [queries, >= k] that likely include the `k` nearest, padded with -1."""
        index, candidate_count, parameters = self._index, k * CANDIDATES_PER_NEIGHBOUR, None
        if not isinstance(index, faiss.IndexFlat):
            probe_count = index.nprobe
            if k > RECALL_K:  # more distant neighbours are spread over more lists
                probe_count = min(math.ceil(probe_count * math.sqrt(k / RECALL_K)), index.nlist)
                parameters = faiss.SearchParametersIVF()
                parameters.nprobe = probe_count
            if isinstance(index, faiss.IndexIVFFastScan):  # ranking errors grow with rows scanned
                candidate_count += math.isqrt(index.ntotal * probe_count // index.nlist)
        rows: IntArray = index.search(queries, candidate_count, params=parameters)[1]
        return rows

    def remove_rows(self, rows: IntArray) -> None:
        """Erase the vectors of `rows` in place. All other rows keep their numbers."""
        if isinstance(self._index, faiss.IndexFlat):
            vectors = faiss.rev_swig_ptr(self._index.get_xb(), self._index.ntotal * self._index.d)
            vectors.reshape(-1, self._index.d)[rows] = 0
        else:
            self._index.remove_ids(rows.astype(np.int64))
        if isinstance(self._index, faiss.IndexIVFFastScan):
            _zero_block_padding(self._index)

    def _calibrate_probes(self, evaluator: "_RecallEvaluator") -> float:
        """Increase `nprobe` until TARGET_RECALL or all lists are reached, and return the recall."""
        index = self._index
        while (recall := evaluator.measure_recall(self)) < TARGET_RECALL and (
            index.nprobe < index.nlist
        ):
            index.nprobe = min(math.ceil(index.nprobe * 1.15), index.nlist)
        return recall


class _RecallEvaluator:
    """Measures recall@10 against an exact search, with the users in `rows` as queries."""

    def __init__(self, embeddings: FloatArray, rows: IntArray) -> None:
        self._embeddings, self._rows, self._queries = embeddings, rows, embeddings[rows]
        chunks = np.array_split(embeddings, math.ceil(len(embeddings) / CHUNK_ROWS))
        top_scores = [
            faiss.kmax(np.matmul(self._queries, chunk.T), RECALL_K)[0] for chunk in chunks
        ]
        # Users with equal histories tie, so any candidate that scores as high as the tenth
        # neighbour is a hit.
        self._thresholds = faiss.kmax(np.hstack(top_scores), RECALL_K)[0][:, -1:] - 1e-5

    def measure_recall(self, index: NeighbourIndex) -> float:
        rows = index.search_candidates(self._queries, RECALL_K)
        scores = np.einsum("qkd,qd->qk", self._embeddings[rows], self._queries)
        is_hit = (scores >= self._thresholds) & (rows >= 0) & (rows != self._rows[:, None])
        return float(np.minimum(is_hit.sum(axis=1) / (RECALL_K - 1), 1).mean())


def _build_ivf_index(
    codec: str,
    centroids: FloatArray,
    codec_sample: FloatArray,
    embeddings: FloatArray,
    list_ids: IntArray,
) -> Any:
    """Train `codec`, a FAISS factory string, on `codec_sample`, and add `embeddings`."""
    list_count, width = centroids.shape
    index: Any = faiss.index_factory(width, f"IVF{list_count},{codec}", faiss.METRIC_INNER_PRODUCT)
    index.quantizer.add(centroids)
    index.train(codec_sample)
    for start in range(0, len(embeddings), 16 * CHUNK_ROWS):
        rows = slice(start, start + 16 * CHUNK_ROWS)
        add_preassigned(index, np.ascontiguousarray(embeddings[rows]), list_ids[rows])
    return index


def _convert_to_fast_scan(ivf_index: Any) -> Any:
    fast_scan_index = faiss.IndexIVFPQFastScan(ivf_index)
    fast_scan_index.implem = SINGLE_THREAD_FAST_SCAN
    # The converted index points into the memory of `ivf_index`. A deserialised copy owns its data.
    return faiss.deserialize_index(faiss.serialize_index(fast_scan_index))


def _zero_block_padding(index: Any) -> None:
    """Zero the unused slots in each list's last block, where FAISS leaves removed rows' codes."""
    packer, zero_code = index.get_CodePacker(), np.zeros(index.code_size, np.uint8)
    for list_id in range(index.nlist):
        size = index.invlists.list_size(list_id)
        if padding := -size % index.bbs:
            byte_count = (size + padding) // index.bbs * packer.block_size
            blocks = faiss.rev_swig_ptr(index.invlists.get_codes(list_id), byte_count)
            for slot in range(size, size + padding):
                packer.pack_1(zero_code, slot, blocks.reshape(-1, packer.block_size))


def _assign_to_centroids(points: FloatArray, centroids: FloatArray) -> IntArray:
    """Return the centroid with the highest inner product: [points]."""
    chunks = np.array_split(points, len(points) // CHUNK_ROWS + 1)
    return np.concatenate([(chunk @ centroids.T).argmax(axis=1) for chunk in chunks])
