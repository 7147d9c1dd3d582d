import numpy as np
import pytest
from fusion_factories import (
    PROJECTION,
    TO_CAMERA,
    build_frame_batch,
    build_random_frame,
    build_tiny_fusion_model,
)

from advdet.errors import UserError
from fusion_tf.pipeline import Pipeline

FRAME = build_random_frame()


@pytest.mark.parametrize("is_saved", [False, True])
def test_pipeline_matches_model_on_dataset_frame(is_saved, tmp_path):
    model, frames = build_tiny_fusion_model("early"), build_frame_batch(FRAME)
    inputs = model.build_inputs(frames.camera.images, model.render_lidar(frames))
    expected, _ = model.detect(inputs, (0, 1, 2))
    model.save(tmp_path / "model.npz")
    actual = Pipeline(tmp_path if is_saved else model, min_score=0)(
        picture=np.asarray(FRAME.sample.image),
        points=FRAME.point_cloud.points,
        projection=PROJECTION,
        to_camera=TO_CAMERA,
    )
    np.testing.assert_allclose(actual.scores[:5], expected.scores[0, :5], atol=1e-4)
    expected_boxes = np.clip(expected.xyxy[0, :5] - (0, 12, 0, 12), 0, (64, 40, 64, 40))
    np.testing.assert_allclose(actual.boxes[:5], expected_boxes, atol=1e-2)


def test_pipeline_rejects_other_model_type():
    with pytest.raises(UserError, match="model has type dict"):
        Pipeline({})
