import numpy as np
import pytest
import tensorflow as tf
from attack_helpers import UNDEFENDED_VICTIM, compute_patch_mask
from factories import build_random_batch, read_records

from apm_tf import cli
from apm_tf.attacks.losses import compute_total_variation
from apm_tf.threat_model import ThreatModel
from apm_tf.training.apm import TrainingAttack

pytestmark = pytest.mark.slow

# The options of each attack, and its goal.
GOALS = {
    "classes=car": "hide",
    "goal=invent:classes=cyclist": "invent",
    "goal=relabel": "relabel",
    "goal=relabel:classes=car:to=cyclist": "relabel",
}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("goals")
    attacks = ",".join(f"pgd:15:{options}" for options in GOALS)
    arguments = ["--limit=7", f"--attacks={attacks}", "--nopatch_local", f"--out={directory}"]
    assert cli.PROGRAM.run(["evaluate", *arguments]) == 0
    return directory


@pytest.fixture(scope="module")
def records(run_directory):
    return list(read_records(run_directory).values())


def test_attack_reaches_each_goal(records):
    for record, goal in zip(records, GOALS.values(), strict=True):
        assert record["success"][goal]["rate"] > 0.5


def test_hiding_one_class_preserves_other_classes(records):
    record = records[0]
    car_count = record["success"]["hide"]["of"]
    assert car_count < record["objects"] / 2
    assert record["missed_share"] * record["objects"] < car_count + 2


def test_failure_examples_are_sorted_by_error_count(records):
    for record in records:
        counts = [failure["hidden"] + max(failure["added"], 0) for failure in record["failures"]]
        assert counts == sorted(counts, reverse=True) != []


def test_records_list_every_stored_figure(records, run_directory):
    for index, record in enumerate(records):
        listed = {name for part in (record, *record["failures"]) for name in part["figures"]}
        stored = run_directory.glob(f"figures/{index}-*")
        assert listed == {f"figures/{path.name}" for path in stored}


def test_training_attack_samples_weights_per_image():
    batch = build_random_batch(*[[[8, 8, 56, 56]]] * 8)
    attack = TrainingAttack(ThreatModel(), 12, ("hide", "relabel"), (0.0, 1.0), local=False)
    attack_fn = attack.build_attack_fn({"undefended": UNDEFENDED_VICTIM.model})
    images = tf.function(attack_fn, autograph=False)(batch).images["undefended"]
    variations = np.sort(compute_total_variation(images, np.float32(compute_patch_mask(batch))))
    assert np.max(variations[1:] / variations[:-1]) > 4
