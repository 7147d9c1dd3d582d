"""Samples of where a threat puts its patches, from which the views are selected."""

from itertools import batched

import numpy as np

from advdet.certification.view_selection import CoverageSamples
from advdet.data.training_loader import ImageLoader
from advdet.runtime.compilation import compile_function
from apm_tf.threat_model import ThreatModel

MAX_OBJECTS_PER_IMAGE = 4  # a crowded image counts as much as any other
DISPLACED_WEIGHT = 0.25  # of one patch at a random position, relative to the threat's patches
_BATCH_SIZE = 16


def sample_coverage(
    loader: ImageLoader, threat_model: ThreatModel, image_count: int, seed: int
) -> CoverageSamples:
    """Place the threat's patches on the first `image_count` examples of `loader`."""
    compute_patch_boxes = compile_function(threat_model.compute_patch_boxes, loader.signature)
    rng, input_size = np.random.default_rng(seed), np.array(loader.image_size[::-1])
    rows = []  # the object, the patches' extent, and the weight
    for indices in batched(range(image_count), _BATCH_SIZE, strict=False):
        batch = loader.load_batch(indices)
        xyxy, _, valid = batch.ground_truth
        for boxes, is_valid, patches in zip(
            xyxy, valid, compute_patch_boxes(batch).numpy(), strict=True
        ):
            patches = patches[(patches[:, 2:] > patches[:, :2]).all(1)]
            if not len(patches):
                continue
            extent = *patches[:, :2].min(0), *patches[:, 2:].max(0)
            objects = rng.permutation(boxes[is_valid])[:MAX_OBJECTS_PER_IMAGE]
            for box in objects:
                size = np.ptp(rng.choice(patches).reshape(2, 2), 0)
                corner = rng.integers(0, input_size - size + 1)
                rows.append([*box, *extent, 1 / len(objects)])
                rows.append([*box, *corner, *corner + size, DISPLACED_WEIGHT / len(objects)])
    table = np.reshape(rows, (-1, 9))
    objects, extents = np.split(table[:, :8] / np.tile(input_size, 4), 2, 1)
    return CoverageSamples(objects, extents, table[:, 8].astype(np.float32))
