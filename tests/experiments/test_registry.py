"""The experiments' command lines, as the two programs parse them."""

import re
from pathlib import Path

import pytest

from apm_tf.attacks.registry import load_attack
from experiments.flag_routing import route_flags
from experiments.registry import EXPERIMENTS, LISTING, build_plan
from experiments.validation import parse_command
from fusion_tf.attacks.parsing import parse_attack_list

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
OUTPUT_DIRECTORY = "a b;c"
BUILT_IN_NAMES = {
    *"none lgs lgs:18 lgs:22 lgs:30 pretrained certified demo detr retinanet".split(),
    *"retinanet-small yolov3 yolov3-small yolo-fastest yolo-fastest-xl mobilenet-yolov3".split(),
}


@pytest.fixture(autouse=True)
def set_data_directory(monkeypatch):
    monkeypatch.setenv("ADVDET_DATA", "/my data")


def parse_experiment(name, *flags):
    commands = route_flags(build_plan(name, "o"), flags)
    return {str(command).removeprefix("o/"): parse_command(command) for command in commands}


def list_model_inputs(config):
    """Return each model or run that `config` reads, independently of the declared dependencies."""
    values = vars(config)
    names = [values.get("detector"), values.get("init")]
    names.append((values.get("adversary") or "").partition("@")[2])
    for field in "defenses", "models", "runs":
        names += values.get(field, [])
    attacks = [text for text in values.get("attacks", []) if not text.startswith("patch:")]
    is_fusion = "models" in values
    parsed = parse_attack_list(attacks, add_noise=False) if is_fusion else map(load_attack, attacks)
    names += [attack.source for attack in parsed]
    return {name.removesuffix("+fill") for name in names if name}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_commands_depend_on_exactly_the_earlier_outputs_that_they_read(name):
    finished = set()
    for command in route_flags(build_plan(name, OUTPUT_DIRECTORY), []):
        config = parse_command(command)
        assert list_model_inputs(config) - BUILT_IN_NAMES == command.dependencies
        assert command.dependencies <= finished
        assert Path(config.out).is_relative_to(OUTPUT_DIRECTORY)
        assert config.out not in finished
        finished.add(config.out)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_reports_merge_every_evaluation_once(name):
    configs = parse_experiment(name).values()
    if reports := [config for config in configs if hasattr(config, "runs")]:
        evaluations = [config.out for config in configs if hasattr(config, "attacks")]
        assert sorted(run for report in reports for run in report.runs) == sorted(evaluations)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_user_seed_reaches_every_command(name):
    configs = parse_experiment(name, "--seed=7").values()
    assert {config.seed for config in configs if not hasattr(config, "runs")} == {7}


def test_listing_names_every_experiment():
    listed = set(re.findall(r"[\w-]+", " ".join(re.findall(r"^  (\S+(?: \S+)*)", LISTING, re.M))))
    listed |= {f"table{index}{suffix}" for index in range(2, 8) for suffix in ("", "-small")}
    assert EXPERIMENTS.keys() <= listed


def test_experiments_use_every_config():
    commands = [command for name in EXPERIMENTS for command in build_plan(name).commands.values()]
    used = {CONFIG_DIRECTORY / f"{name}.flags" for c in commands for name in c.config_names}
    assert used == set(CONFIG_DIRECTORY.rglob("*.flags"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("default", "runs/default"),
        ("table3", "runs/apm-paper"),
        ("table3-small", "runs/apm-small"),
        ("retinanet-inria", "runs/apm-retinanet"),
        ("retinanet-transfer", "runs/apm-paper"),
    ],
)
def test_build_plan_selects_the_default_output_directory(name, expected):
    assert build_plan(name).output_directory == expected


def test_published_detectors_keep_the_resize_mode_of_their_results():
    configs = [config for name in EXPERIMENTS for config in parse_experiment(name).values()]
    stretching = ("yolo-fastest", "mobilenet-yolov3", "yolov4")
    affected = [c for c in configs if getattr(c, "detector", "").startswith(stretching)]
    newer = [*parse_experiment("certified").values(), *parse_experiment("table2-inria").values()]
    modes = {(config in newer, config.resize) for config in affected}
    assert modes == {(False, "letterbox"), (True, "stretch")}


def test_tables_follow_the_apm_papers_protocol():
    runs = parse_experiment("tables")
    coco, inria = runs["objects/apm"], runs["people/apm"]
    assert (coco.detector, coco.limit, coco.image_size) == ("yolov3", None, None)
    assert (coco.attack_steps, coco.tune_steps, inria.attack_steps) == (10, 0, 30)
    assert (coco.bare_patches, inria.bare_patches) == (False, False)
    assert (inria.detector, inria.data) == ("o/people/finetuned", "inria")
    assert inria.tune_steps > 0 == runs["people/apm-fixed"].tune_steps
    assert runs["people/apm-tv"].tv_weights == ("0", "0.01")
    assert runs["people/adv-n80"].attack_steps == 80
    assert runs["objects/scores/around"].attacks == ("pgd:10@none", "pgd:20@none", "pgd:30@none")


def test_yolov3_uses_darknets_coco_split():
    configs = [*parse_experiment("tables").items(), *parse_experiment("retinanet-transfer").items()]
    assert {(c.command, c.data) for name, c in configs if name.startswith("objects/")} == {
        ("apm-tf train", "coco:o/darknet_split/instances_train.json"),
        ("apm-tf evaluate", "coco:o/darknet_split/instances_val.json"),
    }


def test_retinanet_uses_the_official_coco_split():
    assert parse_experiment("retinanet-coco")["objects/scores/apm"].data == "coco"


def test_timed_evaluations_are_exclusive():
    evaluations = build_plan("tables-small", "o").list_evaluations()
    exclusive = [str(command) for command in evaluations if command.is_exclusive]
    assert exclusive == ["o/objects/scores/times", "o/people/scores/times"]


def test_fusion_paper_follows_the_papers_protocol():
    runs = parse_experiment("fusion-paper")
    waymo, kitti, variant = runs["waymo/late"], runs["kitti/late"], runs["kitti/late-car"]
    assert (waymo.split, waymo.init, waymo.width, waymo.epochs) == ("train:10", None, 1, 300)
    assert (kitti.init, runs["kitti/scores/late"].sample) == ("o/waymo/late", 118)
    assert (variant.adversary, variant.epochs, variant.learning_rate) == ("car", 25, 1e-3)


def test_fusion_paper_shares_one_frame_cache():
    configs = parse_experiment("fusion-paper").values()
    assert {config.cache for config in configs if not hasattr(config, "runs")} == {"o/cache"}
