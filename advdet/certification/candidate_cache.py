"""Caches the views' candidates, since an evaluation runs each clean batch several times."""

import threading
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from advdet.data.content_hashes import compute_bytes_hash
from advdet.structures.boxes import Detections

MAX_CACHE_BYTES = 2**27  # 15,000 images with the default views


class CandidateCache:
    """Calls `detect_candidates` once for equal images. It drops the least recently used first."""

    def __init__(
        self, detect_candidates: Callable[[tf.Tensor], Detections], max_bytes: int = MAX_CACHE_BYTES
    ) -> None:
        self._detect_candidates, self._free_bytes = detect_candidates, max_bytes
        self._entries: OrderedDict[str, Detections] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, images: tf.Tensor) -> Detections:
        """Return the candidates [B, V, M] of images [B, H, W, 3], as arrays."""
        key = compute_bytes_hash(np.asarray(images).tobytes())
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        candidates = Detections(*map(np.asarray, self._detect_candidates(images)))
        with self._lock:
            if self._entries.setdefault(key, candidates) is candidates:
                self._free_bytes -= _count_bytes(candidates)
            while self._free_bytes < 0:
                self._free_bytes += _count_bytes(self._entries.popitem(last=False)[1])
        return candidates


def _count_bytes(candidates: Detections) -> int:
    return sum(field.nbytes for field in candidates)
