import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from advdet.data.datasets.simulated import CAMERA, build_scene, render_sample
from advdet.simulator.scene import compute_rotation_matrix

SCENE_NAMES = st.integers(0, 199).map(lambda index: f"val_{index:06d}")


def render_bytes(scene_name):
    return render_sample(build_scene(scene_name)).image.tobytes()


def test_scene_is_deterministic():
    assert render_bytes("test_000003") == render_bytes("test_000003")


def test_scene_depends_on_split():
    assert render_bytes("test_000003") != render_bytes("train_000003")


@given(SCENE_NAMES)
def test_annotation_lies_in_projected_3d_box_of_same_class(scene_name):
    scene, projected_boxes = build_scene(scene_name), []
    unit_corners = np.indices((2, 2, 2)).reshape(3, 8).T - (0.5, 0.5, 0)
    for actor in scene.actors:
        rotation = compute_rotation_matrix(actor.heading)
        corners = (unit_corners * actor.size) @ rotation.T + (*actor.position, 0)
        pixels = CAMERA.project_points(corners)
        projected_boxes.append((actor.label, pixels.min(0) - 3, pixels.max(0) + 3))
    annotations = render_sample(scene).annotations
    for box, label in zip(annotations.xyxy, annotations.labels, strict=True):
        assert any(
            label == actor_label and (low <= box[:2]).all() and (box[2:] <= high).all()
            for actor_label, low, high in projected_boxes
        )
