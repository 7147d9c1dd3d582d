"""Random crops of training images, so that a step's cost does not grow with the background."""

from functools import lru_cache

import numpy as np

from advdet.data.augmentation import clip_annotations
from advdet.data.preprocessing import InputSample
from advdet.data.training_loader import ImageLoader, TrainingExample

OBJECT_CROP_PROBABILITY = 0.8
CENTER_JITTER = 0.2  # as a fraction of the crop's sides
CACHE_SIZE = 4096  # crops; each replay loads its crop again


class RandomCropLoader(ImageLoader):
    """Crops the examples of another loader, usually near an object.

    An object is likeliest to be selected if its area is half of the crop's.

    Args:
        loader: Supplies the full images.
        image_size: The height and width of a crop.
    """

    def __init__(self, loader: ImageLoader, image_size: tuple[int, int]) -> None:
        self._loader, self.image_size = loader, image_size
        self._load_cached_crop = lru_cache(CACHE_SIZE)(self._load_crop)

    def __call__(self, example_index: int) -> TrainingExample:
        return self._load_cached_crop(example_index)

    def _load_crop(self, example_index: int) -> TrainingExample:
        (image, annotations, valid_region), random_key = self._loader(example_index)
        rng = np.random.default_rng([*random_key.view(np.uint32), 1])
        size = np.array(self.image_size[::-1])  # width, height
        center = rng.uniform(valid_region[:2], valid_region[2:])
        boxes = annotations.xyxy[~annotations.crowd].reshape(-1, 2, 2)
        if len(boxes) and rng.random() < OBJECT_CROP_PROBABILITY:
            area_fractions = np.ptp(boxes, 1).prod(1) / size.prod()
            weights = np.minimum(area_fractions, 0.25 / area_fractions)
            center = rng.choice(boxes, p=weights / weights.sum()).mean(0)
            center += CENTER_JITTER * size * rng.uniform(-1, 1, 2)
        left, top = corner = np.clip(center - size / 2, 0, image.shape[1::-1] - size).astype(int)
        offset = np.tile(corner, 2)
        valid_region = np.clip(valid_region - offset, 0, np.tile(size, 2)).astype(np.int32)
        annotations = annotations._replace(xyxy=annotations.xyxy - offset)
        annotations = clip_annotations(annotations, valid_region)
        crop = image[top : top + size[1], left : left + size[0]].copy()
        return InputSample(crop, annotations, valid_region), random_key
