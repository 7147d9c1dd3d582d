"""Each exported file, in its own runtime, against the library."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from factories import (
    build_tiny_detector,
    build_tiny_soft_mask,
    load_simulated_dataset,
)
from PIL import Image

import apm_tf
from advdet.data.entry import Annotations, Sample
from advdet.data.preprocessing import prepare_input_sample
from advdet.detectors.postprocessing import detect_objects
from advdet.errors import UserError
from advdet.nn.serialization import load_network
from advdet.structures.image_detections import convert_to_image_coordinates
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.inpainting import Inpainter
from apm_tf.defenses.lgs import LocalGradientSmoothing
from apm_tf.defenses.registry import PRETRAINED_DIRECTORY
from apm_tf.defenses.sac import SegmentAndComplete
from apm_tf.defenses.serialization import save_defense
from apm_tf.deployment.exporter import check_exportable, export_defense, export_pipeline
from apm_tf.detectors.adapters import NumPyDetector, TensorFlowDetector

pytestmark = pytest.mark.optimized

RUNTIMES = ["saved_model", "litert", "onnx"]
LOAD_SCRIPT = """
import sys
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

image = np.full((40, 50, 3), 255, np.uint8)
saved_model = tf.saved_model.load(sys.argv[1])
litert = Interpreter(sys.argv[1] + ".tflite").get_signature_runner()
print(float(saved_model.serve(image)["scores"][0]), float(litert(picture=image)["scores"][0]))
"""


def load_pretrained_defense():
    network, inpainter_network = (
        load_network(PRETRAINED_DIRECTORY / name)[0] for name in ("masknet.npz", "fill.npz")
    )
    return HardMaskDefense(network, Inpainter(inpainter_network))


def load_exported_function(directory, runtime):
    if runtime == "saved_model":
        model = tf.saved_model.load(str(directory))
        return lambda image: {name: x.numpy() for name, x in model.serve(image).items()}
    if runtime == "litert":
        runner = Interpreter(f"{directory}.tflite").get_signature_runner()
        return lambda image: runner(picture=image)
    session, names = onnxruntime.InferenceSession(f"{directory}.onnx"), ["defended", "mask"]
    return lambda image: dict(zip(names, session.run(names, {"picture": image}), strict=True))


def load_scene():
    return load_simulated_dataset(1).entries[0].load().image


def build_patched_image(size):
    pixels = np.array(load_scene())
    pixels[10:50, 20:60] = np.random.default_rng(0).integers(0, 256, (40, 40, 3))
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST))


def apply_noise_patch(image, size, block_size=1):
    """Return the patched image and the patch's bool mask."""
    pixels, patch_mask = np.array(image), np.zeros(image.size[::-1], bool)
    blocks = np.random.default_rng(0).integers(0, 256, (size // block_size, size // block_size, 3))
    region = np.s_[101 : 101 + size, 603 : 603 + size]
    pixels[region], patch_mask[region] = blocks.repeat(block_size, 0).repeat(block_size, 1), True
    return pixels, patch_mask


def build_adapter(transform_fn):
    """Return a detector with one box, whose score is `transform_fn` of the mean pixel value."""

    def predict_boxes(images):
        scores = tf.reshape(transform_fn(tf.reduce_mean(images, [1, 2, 3])), [-1, 1, 1])
        return tf.ones_like(scores) * [2.0, 3.0, 20.0, 30.0], scores

    return DefendedDetector(None, TensorFlowDetector(predict_boxes, ["object"], 32))


@pytest.fixture(scope="module")
def pretrained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    export_defense(load_pretrained_defense(), (320, 320), "letterbox", directory)
    return directory / "masknet"


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo") / "runs/whole"
    apm_tf.export("pretrained", "demo", out=directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_exported_defense_equals_library_at_input_size(pretrained_directory, runtime):
    image = build_patched_image((320, 320))
    expected = load_pretrained_defense()(image[None] / np.float32(255))
    actual = load_exported_function(pretrained_directory, runtime)(image)
    assert np.mean(expected.mask[0, 17:83, 34:100]) < 0.1
    np.testing.assert_array_equal(actual["mask"], 255 * expected.mask[0, ..., 0])
    np.testing.assert_allclose(actual["defended"], 255 * expected.images[0], atol=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_exported_defense_extends_library_mask_only_for_large_images(demo_directory, runtime):
    defend_image = load_exported_function(demo_directory / "masknet", runtime)
    pipeline = apm_tf.Pipeline("demo")
    for size, max_added_fraction in ((384, 301), 0.02), ((150, 100), 0.005), ((1, 40), 0.005):
        image = build_patched_image(size)
        outputs = defend_image(image)
        is_kept, is_removed_by_library = outputs["mask"] > 0, pipeline(image).mask
        assert np.mean(is_kept & is_removed_by_library) < 0.005
        assert np.mean(~is_kept & ~is_removed_by_library) < max_added_fraction
        np.testing.assert_array_equal(outputs["defended"][is_kept], image[is_kept])


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("patch_size", "block_size"), [(40, 1), (200, 1), (200, 8)])
def test_exported_defense_inpaints_patch_in_large_image(
    pretrained_directory, runtime, patch_size, block_size
):
    scene = load_scene().resize((1224, 370), Image.Resampling.BILINEAR)
    image, patch_mask = apply_noise_patch(scene, patch_size, block_size)
    outputs = load_exported_function(pretrained_directory, runtime)(image)
    assert np.mean(outputs["mask"][patch_mask] == 0) > 0.95
    assert np.mean(outputs["mask"][~patch_mask] == 0) < 0.03
    assert np.abs(np.diff(np.float32(outputs["defended"]), axis=1))[patch_mask[:, 1:]].mean() < 4


@pytest.mark.slow
def test_exported_defense_separates_patch_from_kitti_texture(pretrained_directory, data_directory):
    defend_image = load_exported_function(pretrained_directory, "onnx")
    patch_fractions, clean_fractions = [], []
    for path in sorted((data_directory / "kitti/training/image_2").iterdir())[:8]:
        image, patch_mask = apply_noise_patch(Image.open(path).convert("RGB"), 40)
        is_removed = defend_image(image)["mask"] == 0
        patch_fractions.append(is_removed[patch_mask].mean())
        clean_fractions.append(is_removed[~patch_mask].mean())
    assert min(patch_fractions) > 0.9
    assert np.mean(clean_fractions) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES[:2])
def test_exported_pipeline_equals_library(demo_directory, runtime):
    run_pipeline = load_exported_function(demo_directory / "pipeline", runtime)
    pipeline = apm_tf.Pipeline("demo")
    class_names = (demo_directory / "classes.txt").read_text().splitlines()
    black_image = np.zeros((50, 70, 3), np.uint8)
    for image in build_patched_image((192, 192)), build_patched_image((384, 301)), black_image:
        actual, expected = run_pipeline(image), pipeline(image).found
        assert [class_names[label] for label in actual["labels"]] == expected.names
        assert bool(expected.names) == image.any()
        np.testing.assert_allclose(actual["boxes"], expected.boxes, atol=0.5)
        np.testing.assert_allclose(actual["scores"], expected.scores, atol=0.02)


@pytest.mark.slow
def test_documented_examples_agree_on_boxes(demo_directory, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/export.md").read_text()
    namespace = {"image": (image := build_patched_image((192, 192)))}
    monkeypatch.chdir(demo_directory.parents[1])
    apm_tf.export("none", "demo", out="runs/static", static_shapes=True)
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
    assert namespace["defended"].shape == image.shape
    expected = namespace["saved_outputs"]["boxes"]
    for boxes in namespace["onnx_boxes"], namespace["litert_outputs"]["boxes"]:
        np.testing.assert_allclose(boxes, expected, atol=0.01)
    undefended_boxes = apm_tf.Pipeline("demo", "none")(image).found.boxes
    np.testing.assert_allclose(namespace["opencv_boxes"].clip(0, 192), undefended_boxes, atol=0.01)


@pytest.mark.slow
def test_exported_soft_mask_equals_library(apm, tmp_path):
    save_defense(tmp_path / "run", masknet := build_tiny_soft_mask())
    apm("export", f"--defense={tmp_path / 'run'}", "--detector=demo", f"--out={tmp_path / 'out'}")
    image = build_patched_image((192, 192))
    expected = 255 * masknet(image[None] / np.float32(255)).images[0]
    for runtime in RUNTIMES:
        actual = load_exported_function(tmp_path / "out/masknet", runtime)(image)["defended"]
        np.testing.assert_allclose(actual, expected, atol=0.6)


@pytest.mark.slow
def test_exported_retinanet_keeps_its_postprocessing(tmp_path):
    options = {"weights": "random", "image_size": 64}
    apm_tf.export("none", "retinanet-small", out=tmp_path, **options)
    image = build_patched_image((64, 64))
    expected = apm_tf.Pipeline("retinanet-small", "none", **options)(image).found
    for runtime in RUNTIMES[:2]:
        actual = load_exported_function(tmp_path / "pipeline", runtime)(image)
        np.testing.assert_allclose(actual["scores"], expected.scores, atol=1e-4)
        np.testing.assert_allclose(actual["boxes"][0], expected.boxes[0], atol=0.1)
    session = onnxruntime.InferenceSession(tmp_path / "pipeline.onnx")
    (scores,) = session.run(["scores"], {"images": np.stack([image, image])})
    np.testing.assert_allclose(scores[1, scores[1] > 0], expected.scores, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("resize_mode", ["letterbox", "stretch"])
def test_exported_pipeline_follows_resize_mode(resize_mode, tmp_path):
    detector, image = build_tiny_detector(), build_patched_image((150, 70))
    export_pipeline(DefendedDetector(None, detector), resize_mode, 0.01, tmp_path)
    sample = Sample(Image.fromarray(image), Annotations.from_rows("", []))
    inputs = prepare_input_sample(sample, detector.image_size, resize_mode)
    expected = detect_objects(detector, inputs.image[None])
    boxes = convert_to_image_coordinates(expected.xyxy[0].numpy(), inputs.valid_region, (150, 70))
    for runtime in RUNTIMES[:2]:
        actual = load_exported_function(tmp_path / "pipeline", runtime)(image)
        np.testing.assert_allclose(actual["scores"][:20], expected.scores[0, :20], atol=5e-3)
        np.testing.assert_allclose(actual["boxes"][0], boxes[0], atol=0.5)


@pytest.mark.slow
def test_exported_adapter_runs_in_new_process(tmp_path):
    gain = tf.Variable(0.75)
    export_pipeline(build_adapter(lambda mean: gain * mean), "stretch", 0.25, tmp_path)
    command = [sys.executable, "-c", LOAD_SCRIPT, tmp_path / "pipeline"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert list(map(float, output.split())) == pytest.approx([0.75, 0.75])


@pytest.mark.parametrize(
    "transform_fn",
    [
        lambda x: tf.py_function(tf.sqrt, [x], tf.float32),
        tf.function(lambda x: tf.numpy_function(np.sqrt, [x], tf.float32), autograph=False),
    ],
    ids=["py_function", "nested_numpy_function"],
)
def test_export_rejects_python_call_before_writing(transform_fn, tmp_path):
    with pytest.raises(UserError, match="calls Python"):
        export_pipeline(build_adapter(transform_fn), "stretch", 0.25, tmp_path)
    assert not list(tmp_path.iterdir())


def test_export_leaves_no_saved_model_for_untracked_resource(tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [0.5]), 1.0)
    model = build_adapter(lambda mean: mean * table.lookup(tf.cast(mean, tf.int32)))
    with pytest.raises(UserError, match="lookup table"):
        export_pipeline(model, "stretch", 0.25, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["classes.txt"]


@pytest.mark.slow
def test_export_keeps_unrelated_files(tmp_path):
    paths = [tmp_path / "pipeline/notes.txt", tmp_path / "pipeline/variables/notes.txt"]
    export_pipeline(build_adapter(lambda mean: 0.5 * mean), "stretch", 0.25, tmp_path)
    for path in paths:
        path.write_text("user data")
    export_pipeline(build_adapter(lambda mean: 0.75 * mean), "stretch", 0.25, tmp_path)
    assert [path.read_text() for path in paths] == ["user data"] * 2
    run_pipeline = load_exported_function(tmp_path / "pipeline", "saved_model")
    assert run_pipeline(np.full((8, 8, 3), 255, np.uint8))["scores"] == pytest.approx([0.75])


@pytest.mark.parametrize(
    ("defense", "defended_detector", "message"),
    [
        (None, None, "no mask to export"),
        (LocalGradientSmoothing(), None, "LocalGradientSmoothing cannot be exported"),
        (SegmentAndComplete(None, None), None, "SegmentAndComplete cannot be exported"),
        (None, DefendedDetector(None, NumPyDetector(list, ["object"], 32)), "NumPyDetector"),
    ],
)
def test_check_exportable_rejects_unsupported_model(defense, defended_detector, message):
    with pytest.raises(UserError, match=message):
        check_exportable(defense, defended_detector)
