"""A surrogate model for transfer attacks: patches are optimized on it, and scored on the victim."""

from dataclasses import dataclass, replace

import tensorflow as tf

from advdet.attacks.losses import MASKED_LOG_SCORE
from advdet.data.class_names import match_classes
from advdet.data.preprocessing import ResizeMode
from advdet.detectors.base import LoadedDetector, LocalForwardFn, build_local_forward
from advdet.nn.windows import WindowedTensor, WindowScatter
from advdet.structures.boxes import RawPredictions


@dataclass(frozen=True, eq=False)
class SurrogateDetector:
    """`source` with the victim's classes and inputs. Classes that `source` lacks score zero."""

    source: LoadedDetector
    class_names: tuple[str, ...]
    image_size: tuple[int, int]
    resize_mode: ResizeMode = "letterbox"
    size_multiple = 1

    def resize_input(self, image_size: tuple[int, int]) -> SurrogateDetector:
        """Also resize `source`, to `image_size` rounded up to its `size_multiple`."""
        multiple = self.source.size_multiple
        height, width = (-(-side // multiple) * multiple for side in image_size)
        source = self.source.resize_input((height, width))
        return replace(self, source=source, image_size=image_size)

    def copy_with_resize_mode(self, resize_mode: ResizeMode) -> SurrogateDetector:
        return replace(self, resize_mode=resize_mode)

    def compute_fingerprint(self) -> str:
        return self.source.compute_fingerprint()

    @property
    def class_mapping(self) -> dict[int, int]:
        """The index in `source` of each class that it has."""
        return match_classes(self.class_names, self.source.class_names)

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        return self.build_local_forward(WindowedTensor(images), classes)(images)

    def build_local_forward(
        self, windowed_images: WindowedTensor, classes: tf.Tensor
    ) -> LocalForwardFn:
        mapping, source_size = self.class_mapping, self.source.image_size
        mapped = tf.gather([mapping.get(i, -1) for i in range(len(self.class_names))], classes)
        source_classes, scatter = tf.maximum(mapped, 0), WindowScatter(windowed_images, None)
        if source_size == self.image_size:
            predict_source = build_local_forward(self.source, windowed_images, source_classes)
        else:

            def predict_source(window_pixels: tf.Tensor) -> RawPredictions:
                images = tf.image.resize(scatter(window_pixels), source_size)
                return self.source.predict_raw(images, source_classes)

        def predict_window(window_pixels: tf.Tensor) -> RawPredictions:
            xyxy, log_scores = predict_source(window_pixels)
            scale = [self.image_size[axis] / source_size[axis] for axis in (1, 0, 1, 0)]
            return RawPredictions(
                xyxy * scale, tf.where(mapped[:, None] >= 0, log_scores, MASKED_LOG_SCORE)
            )

        return predict_window
