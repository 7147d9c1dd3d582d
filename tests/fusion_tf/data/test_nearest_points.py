import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from advdet.data.entry import Modality
from advdet.data.registry import load_dataset
from advdet.runtime.compilation import TraceOptions, bind_trace_options, compile_function
from fusion_tf.data.depth_maps import render_batch_maps
from fusion_tf.data.frames import build_frame_load_fn
from fusion_tf.data.nearest_points import find_nearest_points, search_in_graph

IMAGE_SIZE = 37, 70  # no multiple of a tile
ACCELERATOR = TraceOptions(on_accelerator=True)


@pytest.fixture(scope="module", params=[False, True], ids=["k-d tree", "in graph"])
def search(request):
    spec = tf.TensorSpec
    return compile_function(
        lambda *arguments: find_nearest_points(*arguments, IMAGE_SIZE),
        *(spec([None, None]), spec([None, None]), spec([None, None], tf.bool)),
        spec([None, 4], tf.int32),
        options=TraceOptions(on_accelerator=request.param),
    )


@given(
    seed=st.integers(0, 999),
    point_count=st.integers(257, 512),
    valid_fraction=st.sampled_from([0, 0.01, 0.3, 1]),
    spread=st.sampled_from([0.1, 5, 40]),
    is_rounded=st.booleans(),  # as Waymo's pixels are, which gives ties
)
def test_search_matches_scipy(search, seed, point_count, valid_fraction, spread, is_rounded):
    rng = np.random.default_rng(seed)
    points = rng.normal(rng.uniform(0, 37, (2, 1, 2)), spread, (2, point_count, 2)).astype("f")
    points = points.round() if is_rounded else points
    valid = rng.random((2, point_count)) < valid_fraction
    regions = np.int32([[0, 0, 70, 37], [*rng.integers(0, 20, 2), *rng.integers(20, 38, 2)]])
    indices = search(points[..., 0], points[..., 1], valid, regions).numpy()
    centers = np.mgrid[:37, :70][::-1].transpose(1, 2, 0) + 0.5
    for row, region in enumerate(regions):
        is_visible = valid[row] & ((points[row] >= region[:2]) & (points[row] < region[2:])).all(1)
        has_point = ((centers > region[:2]) & (centers < region[2:])).all(2) & is_visible.any()
        np.testing.assert_array_equal(indices[row] > 0, has_point)
        nearest = indices[row][has_point] - 1 - row * point_count
        assert ((nearest >= 0) & is_visible[nearest]).all()
        expected, _ = KDTree(points[row][is_visible]).query(centers[has_point])
        actual = np.linalg.norm(points[row][nearest] - centers[has_point], axis=1)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.slow
def test_rendering_under_xla_equals_kd_tree_on_real_frames(data_directory):
    dataset, size = load_dataset(f"kitti:{data_directory / 'kitti'}", ["val"], ()), (224, 640)
    frames, _ = build_frame_load_fn(dataset, size, 0, Modality.POINT_CLOUD)([0, 1])

    def render_with_gradient(point_clouds, offsets):
        with tf.GradientTape() as tape:
            tape.watch(offsets)
            maps = render_batch_maps(point_clouds, frames.valid_region, size, offsets)
        return *maps, tape.gradient(maps.depth, offsets)

    offsets = tf.zeros_like(frames.point_clouds.points)
    compiled = tf.function(
        bind_trace_options(render_with_gradient, ACCELERATOR), jit_compile=True, autograph=False
    )
    actual, expected = (f(frames.point_clouds, offsets) for f in (compiled, render_with_gradient))
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-3)
    for index in 0, 2:  # a tie, to float32's precision, may go to either point
        assert np.isclose(actual[index], expected[index], 1e-5, 1e-5).mean() > 0.9999


def test_in_graph_search_has_no_tensor_of_pixels_times_points():
    """Brute force would have 27 billion elements for each of these frames."""
    x, valid = tf.TensorSpec([8, 2**16]), tf.TensorSpec([8, 2**16], tf.bool)
    graph = search_in_graph.get_concrete_function(
        x, x, valid, tf.TensorSpec([8, 4], tf.int32), (640, 640)
    ).graph.as_graph_def(add_shapes=True)
    sizes = [
        tf.TensorShape(shape).num_elements() or 0
        for function in graph.library.function
        for node in function.node_def
        for shape in node.attr["_output_shapes"].list.shape
    ]
    assert max(sizes) == 640 * 640 * 64
