"""The model that patches are optimized against, with its compiled functions."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import tensorflow as tf

from advdet.data.batching import ImageBatch, build_batch_signature
from advdet.detectors.base import Detector
from advdet.runtime.compilation import TraceOptions, compile_function
from advdet.structures.boxes import rasterize_boxes
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.threat_model import ThreatModel

SAMPLE_IMAGE_COUNT = 6  # the dataset's first images, for `start=photo` and the universal patch
PATCH_BOXES_SPEC = tf.TensorSpec([None, None, 4], tf.int32)


class VictimModel:
    """Shares traces among attacks: one serves every image, patch size and loss weight.

    Args:
        model: The attacked model.
        threat_model: Places the patches.
        load_samples: Returns up to `SAMPLE_IMAGE_COUNT` images, if an attack needs them.
        use_local_inference: Recompute only the features that the patches affect.
        surrogate: Replaces the detector wherever a gradient is needed.
        trace_options: Of every compiled function.
    """

    def __init__(
        self,
        model: DefendedDetector,
        threat_model: ThreatModel,
        load_samples: Callable[[], ImageBatch] | None = None,
        *,
        use_local_inference: bool = True,
        surrogate: Detector | None = None,
        trace_options: TraceOptions | None = None,
    ) -> None:
        self.model, self.threat_model = model, threat_model
        self.differentiable_model = replace(model, detector=surrogate) if surrogate else model
        size = model.image_size
        self.expected_span = threat_model.estimate_patch_span(size) if use_local_inference else None
        self.batch_signature = build_batch_signature(size)
        self.trace_options = trace_options or TraceOptions()
        self._load_samples = load_samples
        self._cache: dict[Hashable, Any] = {}
        self._cache_lock = threading.RLock()
        self.compute_patch_boxes = compile_function(
            threat_model.compute_patch_boxes, self.batch_signature
        )
        self.rasterize_boxes = compile_function(
            partial(rasterize_boxes, image_size=size), PATCH_BOXES_SPEC
        )

    @cached_property
    def samples(self) -> ImageBatch:
        assert self._load_samples, "this attack needs sample images"
        return self._load_samples()

    def get_cached[T](self, key: Hashable, create_value: Callable[[], T]) -> T:
        """Return the value stored under `key`. One thread creates it, and the others wait."""
        with self._cache_lock:
            if key not in self._cache:
                self._cache[key] = create_value()
            return self._cache[key]

    def get_compiled(
        self, key: Hashable, function: Callable[..., Any], *signature: Any
    ) -> Callable[..., Any]:
        """Return the compiled `function`. Later calls with the same `key` reuse its trace."""
        return self.get_cached(
            key, lambda: compile_function(function, *signature, options=self.trace_options)
        )
