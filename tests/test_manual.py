"""The manual: its examples run, and its links, flags and names exist.

An example runs as written, except that `replacements` may shorten its training or its data.
"""

import inspect
import re
import shlex
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, load_simulated_dataset, read_records
from fusion_factories import TINY_CFG, build_tiny_fusion_model
from PIL import Image

import apm_tf
import fusion_tf
from advdet.runs import context
from advdet.runtime.distribute import create_distributed_context
from apm_tf import cli as apm_cli
from apm_tf.attacks.registry import ATTACK_TYPES
from apm_tf.evaluation.cases import EvaluatedModel
from fusion_tf import cli as fusion_cli

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
PYTHON_PAGE, EXTENDING_PAGE = DOCS / "python.md", DOCS / "extending.md"
VERSION_0_5_0_PAGE = ROOT / "tests/fixtures/examples_0_5_0.md"
PROGRAMS = {program.name: program for program in (apm_cli.PROGRAM, fusion_cli.PROGRAM)}
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Of the command line itself, of `setup` and of TensorBoard, and the placeholder in `--flag=value`.
OTHER_FLAGS = {"help", "version", "flagfile", "test", "logdir", "flag"}
SLURM_FLAGS = {"nodes", "ntasks-per-node", "gpus-per-node", "cpus-per-task", "time"}
SLURM_FLAGS |= {"kill-on-bad-exit"}
ARGPARSE_SCRIPTS = [ROOT / "experiments/cli.py", ROOT / "benchmarks/__main__.py"]
FLAG = re.compile(r"(?<![\w-])--([a-z][\w-]*)")

SHORT_MASK_TRAINING = "steps=1, attack_steps=0, bare_patches=False, batch_size=2, image_size=32"
SHORT_FUSION_TRAINING = 'steps=1, batch_size=2, init="tiny.cfg", weights="random", limit=2'

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
for_each_package = pytest.mark.parametrize("package", [apm_tf, fusion_tf], ids=lambda p: p.__name__)


def read_section(page, heading):
    return page.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def read_code(page, heading=None, language="python"):
    """Return the code blocks of `page`, or of its section `heading`, concatenated."""
    text = read_section(page, heading) if heading else page.read_text()
    return "\n".join(code for tag, code in CODE_BLOCK.findall(text) if tag == language)


def run_example(page, heading, namespace, replacements=()):
    """Execute a section's Python code in `namespace`, and return that."""
    code = read_code(page, heading)
    assert code
    for old_text, new_text in dict(replacements).items():
        assert old_text in code
        code = code.replace(old_text, new_text)
    path = Path("example.py").absolute()  # AutoGraph reads a function's source from its file
    path.write_text(code)
    exec(compile(code, path, "exec"), namespace)
    return namespace


def list_commands(page, heading=None):
    """Return the words of each `apm-tf` and `fusion-tf` command in the shell blocks."""
    lines = read_code(page, heading, "sh").replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(tuple(PROGRAMS))]


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_link_targets(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", CODE_BLOCK.sub("", page.read_text()))
    return [target for target in targets if "://" not in target]


def list_case_names(records):
    return [(record["defense"], record["attack"]) for record in records]


@pytest.fixture(autouse=True)
def isolate_example(monkeypatch, tmp_path):
    """Run in an empty directory, and on one replica, since training is traced for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        context, "create_distributed_context", lambda *_: create_distributed_context("single")
    )


@pytest.fixture
def loaded():
    """The variables of python.md's first example, which the later ones use."""
    return run_example(PYTHON_PAGE, "Load a detector, a defense and a dataset", {})


@pytest.fixture
def images():
    return [np.asarray(entry.load().image) for entry in load_simulated_dataset(2).entries]


@pytest.fixture
def user_models():
    """The reader's `model` and `predict`, which the adapter examples wrap."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((IMAGE_SIDE, IMAGE_SIDE, 3))
    outputs = keras.layers.Reshape((4, 7))(keras.layers.Conv2D(7, 32, 32)(inputs))
    fractions = 0.1 * keras.ops.tanh(outputs[..., :4]) + np.float32([0.2, 0.3, 0.7, 0.8])
    return {
        "model": keras.Model(inputs, [fractions, outputs[..., 4:] + 1]),
        "predict": lambda image: ([[5, 6, 30, 40]], [image.mean() / 255], [1]),
    }


@for_each_page
def test_page_links_resolve(page):
    broken_targets = []
    for target in list_link_targets(page):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken_targets.append(target)
    assert broken_targets == []


@for_each_page
def test_page_flags_exist(page):
    known_flags = OTHER_FLAGS | SLURM_FLAGS
    for path in ARGPARSE_SCRIPTS:
        known_flags.update(re.findall(r'add_argument\(\s*"--(\w+)', path.read_text()))
    for program in PROGRAMS.values():
        for config_class in program.commands.values():
            options = config_class.get_options()
            known_flags |= options.keys()
            known_flags |= {f"no{name}" for name in options if options[name].syntax == "boolean"}
    assert set(FLAG.findall(page.read_text())) - known_flags == set()


@for_each_page
def test_page_commands_parse(page):
    for name, *arguments in list_commands(page):
        assert PROGRAMS[name].parse_command(arguments).out


@for_each_page
def test_page_source_paths_exist(page):
    directories = "advdet|apm_tf|fusion_tf|configs|experiments|results|tests|benchmarks|docs"
    paths = re.findall(rf"`((?:{directories})/[\w./-]+)`", page.read_text())
    example_paths = {"apm_tf/attacks/flat_patch.py"}  # which extending.md tells the reader to write
    assert {path for path in paths if not (ROOT / path).exists()} - example_paths == set()


def test_readme_links_every_page():
    linked_paths = {ROOT / name.partition("#")[0] for name in list_link_targets(ROOT / "README.md")}
    assert set(PAGES) - linked_paths == {ROOT / "README.md"}


@for_each_package
def test_api_reference_matches_public_names(package):
    section = read_section(DOCS / "api.md", f"`{package.__name__}`")
    documented_names = set(re.findall(r"^### `(\w+)`$", section, re.MULTILINE))
    assert documented_names <= set(package.__all__)
    for name in set(package.__all__) - documented_names:
        pages = (DOCS / "onnx.md", DOCS / "pytorch.md")
        assert any(re.search(rf"[`.]{name}\b", page.read_text()) for page in pages), name


@for_each_package
def test_api_reference_matches_signatures(package):
    def list_parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    section = read_section(DOCS / "api.md", f"`{package.__name__}`")
    signatures = re.findall(r"^`(\w+)\((.*)\)`$", section, re.MULTILINE)
    assert signatures
    for name, parameters in signatures:
        documented = eval(f"lambda {parameters}: None")
        assert list_parameters(documented) == list_parameters(getattr(package, name)), name


@pytest.mark.slow
def test_readme_first_command_shows_attack_and_defense(apm):
    _, *arguments = list_commands(ROOT / "README.md")[0]
    apm(*arguments, "--limit=4")
    run_directory = apm_cli.PROGRAM.parse_command(arguments).output_directory
    ap50 = {case: record["ap50"] for case, record in read_records(run_directory).items()}
    assert ap50["none", "pgd:30@none"] < 0.5 < ap50["pretrained", "pgd:30@none"]
    assert (run_directory / "report.html").is_file()


def test_loading_example_gives_labeled_images(loaded):
    assert re.fullmatch(r"\d+\.\d+\.\d+", apm_tf.__version__)
    assert loaded["detector"].class_names == ("car", "pedestrian", "cyclist")
    assert (loaded["defense"].name, len(loaded["dataset"])) == ("pretrained", 4)
    assert (loaded["image"].shape, loaded["image"].dtype) == ((192, 192, 3), np.uint8)
    assert loaded["boxes"].shape == (len(loaded["names"]), 4)


@pytest.mark.slow
def test_pipeline_example_batch_matches_single_image(loaded):
    run_example(PYTHON_PAGE, "Detect objects behind a defense", loaded)
    result, results = loaded["result"], loaded["results"]
    assert len(results) == 4
    assert result.found.names
    assert results[0].found.names == result.found.names
    np.testing.assert_allclose(results[0].found.boxes, result.found.boxes, atol=0.01)
    np.testing.assert_array_equal(results[0].mask, result.mask)


@pytest.mark.slow
def test_generate_patches_example_hides_objects_within_patches(loaded):
    patches = run_example(PYTHON_PAGE, "Generate adversarial images", loaded)["patches"]
    np.testing.assert_array_equal(Image.open("attacked.png"), patches.images[0])
    np.testing.assert_array_equal(patches.clean_images[0], loaded["image"])
    is_changed = np.any(np.stack(patches.images) != np.stack(patches.clean_images), -1)
    assert not (is_changed & ~np.stack(patches.patch_masks)).any()
    count_before, count_after = (
        sum(len(found.names) for found in detections)
        for detections in (patches.detections_before, patches.detections_after)
    )
    assert count_after < count_before


@pytest.mark.slow
def test_evaluate_example_scores_without_writing(loaded):
    records = run_example(PYTHON_PAGE, "Score defenses under attack", loaded)["records"]
    ap50 = dict(zip(list_case_names(records), (r["ap50"] for r in records), strict=True))
    assert ap50["none", "pgd:20@none"] < 0.5 < ap50["pretrained", "pgd:20@none"]
    assert ap50["none", "clean"] > 0.7
    assert [path.name for path in Path().iterdir()] == ["example.py"]


@pytest.mark.slow
def test_adapter_example_uses_given_name(loaded):
    records = run_example(PYTHON_PAGE, "Score a function of your own", loaded)["records"]
    assert list_case_names(records) == [("blur", "clean"), ("blur", "noise")]


@pytest.mark.slow
def test_train_example_gives_usable_defense(loaded):
    replacements = {"steps=500": SHORT_MASK_TRAINING, '"train")': '"train", limit=4)'}
    run_example(PYTHON_PAGE, "Train a defense", loaded, replacements)
    assert (loaded["run_directory"] / "masknet.npz").is_file()
    assert loaded["trained_pipeline"](loaded["image"]).found.names


@pytest.mark.slow
def test_custom_loop_example_updates_only_masknet_on_two_replicas(two_replicas):
    replacements = {"= 8, 500": "= 2, 2", "Strategy()": 'Strategy(["CPU:0", "CPU:1"])'}
    example = run_example(PYTHON_PAGE, "Train MaskNet in your own loop", {}, replacements)
    masknet, detector = example["masknet"], example["detector"]
    assert example["strategy"].num_replicas_in_sync == 2
    assert len(example["losses"]) == 2
    assert all(0 < loss < np.inf for loss in example["losses"])
    for variable, initial in zip(masknet.weights, apm_tf.MaskNet().weights, strict=True):
        replica0, replica1 = example["strategy"].experimental_local_results(variable.value)
        np.testing.assert_array_equal(replica0, replica1)
        assert not np.array_equal(replica0, initial), variable.path
    assert detector.model.compute_fingerprint() == apm_tf.load_detector("demo").fingerprint


@pytest.mark.slow
def test_fusion_training_example_scores_trained_model():
    Path("tiny.cfg").write_text(TINY_CFG)
    replacements = {"steps=1200": SHORT_FUSION_TRAINING, "limit=16": "limit=2"}
    example = run_example(PYTHON_PAGE, "Train and score a camera-LiDAR model", {}, replacements)
    assert [r["attack"] for r in example["records"]] == ["clean", "lidar:0.1", "lidar:0.1:noise"]
    assert fusion_tf.load_model(example["model"]).model_type == "early"


def test_depth_map_example_renders_wall_with_gradient():
    example = run_example(PYTHON_PAGE, "Render depth maps", {})
    np.testing.assert_allclose(example["maps"].depth, np.full((192, 192), 10), rtol=1e-6)
    # Moving every point 1 m forward raises the mean depth by 1 m.
    gradient = tf.convert_to_tensor(example["gradient"])
    np.testing.assert_allclose(np.sum(gradient, 0), [0, 0, 1], atol=1e-3)


@pytest.mark.slow
def test_sensor_attack_example_stays_within_epsilon(loaded):
    run_example(PYTHON_PAGE, "Render depth maps", loaded)
    loaded["model"] = build_tiny_fusion_model("early").resize_input((192, 192))
    result = run_example(PYTHON_PAGE, "Attack one frame", loaded)["attacked_frame"]
    assert np.abs(result.image.astype(int) - loaded["image"]).max() == 2
    assert np.abs(result.points - loaded["points"]).max() == pytest.approx(0.3, abs=1e-4)
    np.testing.assert_allclose(
        result.detections_before.boxes, loaded["detections"].boxes, atol=0.01
    )


@pytest.mark.slow
def test_custom_attack_examples_lower_ap_as_objects():
    example = {}
    for heading in ("A custom attack loss", "A custom attack", "Running a custom attack"):
        run_example(EXTENDING_PAGE, heading, example)
    ap50 = {record["attack"]: record["ap50"] for record in example["records"]}
    assert list(ap50) == ["clean", "top_score", "from_gray"]
    assert max(ap50["top_score"], ap50["from_gray"]) < ap50["clean"] - 0.2


@pytest.mark.slow
def test_custom_attack_examples_load_from_file(apm):
    code = [read_code(EXTENDING_PAGE, h) for h in ("A custom attack loss", "A custom attack")]
    Path("my_attacks.py").write_text("\n".join(code))
    ((_, *arguments),) = list_commands(EXTENDING_PAGE, "Running a custom attack")
    apm(*arguments, "--limit=1")
    assert list(read_records(Path("runs/custom"))) == [("none", "top_score"), ("none", "from_gray")]


@pytest.mark.slow
def test_built_in_attack_example_needs_one_registry_line(monkeypatch):
    example = run_example(EXTENDING_PAGE, "A built-in attack", {})
    monkeypatch.setitem(ATTACK_TYPES, "flat", example["FlatPatch"])
    patches = apm_tf.generate_patches("simulated", "demo", "flat:level=1", limit=1)
    assert set(patches.images[0][patches.patch_masks[0]].ravel()) == {255}


@pytest.mark.slow
def test_metric_example_adds_record_field(loaded, monkeypatch):
    metric = run_example(EXTENDING_PAGE, "A metric", {})["DetectionCountMetric"]()
    build_case = EvaluatedModel.build_case
    monkeypatch.setattr(
        EvaluatedModel, "build_case", lambda *args: replace(build_case(*args), metrics=[metric])
    )
    (record,) = apm_tf.evaluate(loaded["dataset"], loaded["detector"], attacks=["clean"])
    results = apm_tf.Pipeline(loaded["detector"], "none")([x.picture for x in loaded["dataset"]])
    assert record["detection_count"] == sum(len(result.found.names) for result in results)


@pytest.mark.slow
def test_own_detector_examples_use_given_names(user_models, images):
    example = run_example(DOCS / "own_detector.md", None, user_models | {"images": images})
    assert [r["defense"] for r in example["records"]] == ["blur"] * 2 + ["posterize"] * 2
    assert {record["detector"] for record in example["records"]} == {"mine"}
    found = apm_tf.Pipeline(example["black_box"], "none", min_score=0)(images[0]).found
    np.testing.assert_allclose(found.boxes, [[15, 18, 90, 120]])


@pytest.mark.slow
def test_version_0_5_0_evaluation_example_runs(images):
    example = run_example(VERSION_0_5_0_PAGE, "Evaluation", {"pictures": images})
    clean, attacked = example["records"]
    assert attacked["ap50"] < 0.7 < clean["ap50"]
    assert example["seen"].mask.shape == images[0].shape[:2]
    assert example["seen"].found.names


@pytest.mark.slow
def test_version_0_5_0_training_example_runs(images):
    example = {"apm_tf": apm_tf, "pictures": images}
    run_example(VERSION_0_5_0_PAGE, "Training", example, {"steps=500": SHORT_MASK_TRAINING})
    assert example["mine"](images[0]).found.names


@pytest.mark.slow
def test_version_0_5_0_fusion_example_runs(images):
    Path("tiny.cfg").write_text(TINY_CFG)
    example = {
        "pictures": images,
        "points": np.random.default_rng(0).uniform((-5, -1, 5), (5, 2, 30), (500, 3)),
        "projection": [[100, 0, 96, 0], [0, 100, 96, 0], [0, 0, 1, 0]],
        "to_camera": np.eye(4),
    }
    replacements = {
        "steps=1200": SHORT_FUSION_TRAINING,
        'out="runs/scores"': 'limit=2, out="runs/scores"',
        "Pipeline(model)": "Pipeline(model, min_score=0)",
    }
    run_example(VERSION_0_5_0_PAGE, "Fusion", example, replacements)
    assert [r["attack"] for r in example["records"]] == ["clean", "lidar:0.1", "lidar:0.1:noise"]
    assert len(example["found"].boxes) == 100


@pytest.mark.slow
def test_version_0_5_0_adapter_examples_run(user_models, images):
    example = run_example(VERSION_0_5_0_PAGE, "Adapters", user_models | {"pictures": images})
    assert [r["defense"] for r in example["records"]] == ["<lambda>"] * 2 + ["<lambda 3>"] * 2
    found = apm_tf.Pipeline(example["black_box"], "none", min_score=0)(images[0]).found
    np.testing.assert_allclose(found.boxes, [[15, 18, 90, 120]])
    assert found.names == ["pedestrian"]
