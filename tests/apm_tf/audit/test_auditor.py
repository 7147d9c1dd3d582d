from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pytest
import tensorflow as tf
from attack_helpers import DEFENDED_VICTIM, OBJECT_BOXES, UNDEFENDED_VICTIM
from factories import build_evaluated_model, build_random_batch, load_simulated_dataset

from advdet.data.registry import load_dataset
from advdet.detectors.yolo.presets import load_yolo
from advdet.evaluation.evaluator import Evaluator
from advdet.nn.windows import WindowedTensor, WindowScatter
from advdet.runtime.compilation import TraceOptions
from apm_tf.attacks.base import BoundPatchAttack
from apm_tf.attacks.registry import load_attack
from apm_tf.attacks.victim import VictimModel
from apm_tf.audit.auditor import Auditor
from apm_tf.audit.runners import create_runner
from apm_tf.defenses.base import DefenseOutput
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.reporting.reporter import DefenseReporter
from apm_tf.threat_model import ThreatModel

pytestmark = pytest.mark.slow

IMAGE_COUNT = 6
TINY_MODEL = replace(build_evaluated_model(UNDEFENDED_VICTIM.model), victim=UNDEFENDED_VICTIM)


@dataclass(frozen=True)
class RoundingDefense:
    """Removes nothing, and has no gradient in any `GradientMode`."""

    def __call__(self, images):
        mask = tf.ones_like(images[..., :1])
        return DefenseOutput(tf.stop_gradient(tf.round(images * 63) / 63), mask, 10 * mask)

    def build_local_forward(self, windowed_input):
        def defend_window(pixels, _):
            output = self(WindowScatter(windowed_input, None)(pixels))
            return output.images, output.logits

        return WindowedTensor(self(windowed_input.base).images), defend_window


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("audit")


@pytest.fixture(scope="module")
def records(two_replicas, run_directory):
    """The records of a defense that only masks gradients, and of the undefended detector."""
    detector = load_yolo("demo")
    dataset = load_dataset("simulated", ["test"], ()).take(IMAGE_COUNT)
    dataset = dataset.remap_classes(detector.class_names)
    rounding, undefended = (
        EvaluatedModel.from_model(DefendedDetector(defense, detector), ThreatModel(), dataset)
        for defense in (RoundingDefense(), None)
    )
    auditor = Auditor(load_attack("worst"), rounding, undefended.victim)
    cases = {
        "noise": rounding.build_case(load_attack("noise"), {"defense": "round"}),
        "pgd": rounding.build_case(load_attack("pgd:10"), {"defense": "round"}),
        "worst": auditor.build_case({"defense": "round"}),
        "clean": undefended.build_case(load_attack("clean"), {"defense": "none"}),
        "undefended": undefended.build_case(load_attack("pgd:10"), {"defense": "none"}),
        "undefended_worst": Auditor(load_attack("worst"), undefended, undefended.victim).build_case(
            {"defense": "none"}
        ),
    }
    evaluator = Evaluator(dataset=dataset, distributed=two_replicas, directory=run_directory)
    return dict(zip(cases, evaluator.evaluate(list(cases.values())), strict=True))


def test_pgd_stalls_on_masked_gradients(records):
    assert records["pgd"]["ap50"] == records["noise"]["ap50"] > 0.5
    assert records["pgd"]["stalled"] == IMAGE_COUNT


def test_audit_breaks_defense_that_only_masks_gradients(records):
    assert records["worst"]["ap50"] <= records["undefended"]["ap50"] < 0.5


def test_audit_is_at_or_below_each_of_its_attacks(records):
    attacks = records["worst"]["audit"]["attacks"]
    assert records["worst"]["ap50"] <= min(attack["ap50"] for attack in attacks)


def test_transfer_attack_wins_on_masked_gradients(records):
    attacks = records["worst"]["audit"]["attacks"]
    assert max(attacks, key=lambda attack: attack["wins"])["attack"] == "pgd:goal=both@none"


def test_checks_fail_on_masked_gradients(records):
    checks = records["worst"]["audit"]["checks"]
    failed = " ".join(check["check"] for check in checks if not check["passed"])
    assert "undefended detector" in failed
    assert "beats noise" in failed  # a tie is a stall


def test_random_search_beats_masked_gradients(records):
    """By less than one object's share of AP50, so `test_checks.py` covers the failed status."""
    (check,) = (c for c in records["worst"]["audit"]["checks"] if "random search" in c["check"])
    pgd_ap50, search_ap50 = check["ap50"]
    assert search_ap50 < pgd_ap50 - 0.02
    assert check["status"] != "passed"


def test_report_shows_budget_and_failed_checks(records, run_directory):
    DefenseReporter().write_report(run_directory, list(records.values()))
    page = (run_directory / "report.html").read_text()
    assert "under a quick audit of 200 steps" in page
    assert 'class="failed"' in page


def test_no_check_fails_on_undefended_detector(records):
    checks = records["undefended_worst"]["audit"]["checks"]
    assert [check for check in checks if not check["passed"]] == []
    assert {c["status"] for c in checks if "the defense" in c["check"]} == {"not applicable"}


def test_mean_steps_stay_within_budget(records):
    for name in "worst", "undefended_worst":
        assert 20 <= records[name]["audit"]["mean_steps"] <= records[name]["audit"]["steps"] == 200


def test_recall_by_size_matches_clean_and_audit_records(records):
    record, clean = records["undefended_worst"], records["clean"]
    recalls = dict(record["audit"]["recall_by_size"])
    assert list(recalls) == [0, 0.5, 1, 1.25]
    assert recalls[0] == record["audit"]["clean_recall"] == clean["recall"]
    assert record["audit"]["clean_ap50"] == clean["ap50"]
    assert recalls[0] >= recalls[0.5] > recalls[1] == record["recall"]


def audit_tiny_model(text, batch, custom_attacks=()):
    auditor = Auditor(load_attack(text), TINY_MODEL, UNDEFENDED_VICTIM, custom_attacks)
    return auditor.perturb(batch)


def test_audit_is_independent_of_batch():
    batch = build_random_batch(*OBJECT_BOXES)
    together = audit_tiny_model("worst:50", batch)
    alone = audit_tiny_model("worst:50", batch.slice_rows(slice(2, 3)))
    np.testing.assert_array_equal(together.inputs.batch.images[2:], alone.inputs.batch.images)
    tf.nest.map_structure(
        lambda rows, row: np.testing.assert_array_equal(rows[2:], row),
        together.diagnostics,
        alone.diagnostics,
    )


@pytest.fixture(scope="module")
def accelerator_audit():
    """A function that audits a defense on the batched path, and the shapes of each attack type."""
    options = TraceOptions(on_accelerator=True, allow_xla=False)
    defended, undefended = (
        EvaluatedModel.from_model(
            replace(DEFENDED_VICTIM.model, defense=defense),
            ThreatModel(),
            load_simulated_dataset(2),
            trace_options=options,
        )
        for defense in (DEFENDED_VICTIM.model.defense, None)
    )
    shapes_by_type, get_compiled = defaultdict(set), VictimModel.get_compiled

    @cache
    def record_shapes(function):
        def call_function(*arguments):
            shapes_by_type[function].add(tuple(map(np.shape, tf.nest.flatten(arguments))))
            return function(*arguments)

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VictimModel, "get_compiled", lambda *a: record_shapes(get_compiled(*a)))
        auditor = Auditor(load_attack("worst:50"), defended, undefended.victim)
        batch = build_random_batch(*OBJECT_BOXES, *(OBJECT_BOXES[0] * n for n in (2, 9, 46, 3)))
        yield auditor, batch, auditor.perturb(batch), shapes_by_type


def test_accelerator_audit_has_four_shapes_per_attack_type(accelerator_audit):
    """The images have 0 to 92 objects, and COCO's have up to 93."""
    *_, shapes_by_type = accelerator_audit
    all_shapes = set().union(*shapes_by_type.values())
    assert {shapes[0][0] for shapes in all_shapes} == {1, 2, 4}
    assert max(map(len, shapes_by_type.values())) == 3  # one for each of those batch sizes


def test_accelerator_audit_is_independent_of_batch(accelerator_audit):
    auditor, batch, together, _ = accelerator_audit
    for rows in slice(0, 1), slice(2, 4):
        part = auditor.perturb(batch.slice_rows(rows))
        np.testing.assert_array_equal(together.inputs.batch.images[rows], part.inputs.batch.images)
        for name, steps in part.diagnostics["steps"].items():
            np.testing.assert_array_equal(together.diagnostics["steps"][name][rows], steps)


def test_batched_runner_gives_each_image_its_own_settings(accelerator_audit):
    victim = accelerator_audit[0].model.victim
    batch = build_random_batch(OBJECT_BOXES[0], OBJECT_BOXES[2])
    attacks = [load_attack(f"pgd:2:{text}") for text in ("step=0.1:open=3", "goal=both:tv=0.01")]

    def optimize_image(runner, model, image):
        attack = attacks[int(image.random_keys[0, 1])]
        request = attack.build_request(model, image)
        return runner.optimize(attack, model, request, image.images).parameters

    actual, expected = (
        runner.map_images(partial(optimize_image, runner, model), batch)
        for model in (victim, DEFENDED_VICTIM)
        for runner in [create_runner(model, None)]
    )
    changed_count = np.sum(np.concatenate(expected) != batch.images)
    assert np.sum(np.abs(np.subtract(actual, expected)) > 1e-4) < 0.01 * changed_count


def test_custom_attack_joins_audit():
    batch = build_random_batch(OBJECT_BOXES[0])
    attack = BoundPatchAttack(replace(load_attack("oracle"), name="custom"), UNDEFENDED_VICTIM)
    variants = audit_tiny_model("worst:50", batch, [attack]).diagnostics
    tf.nest.map_structure(
        np.testing.assert_array_equal, variants["attacks"]["custom"], variants["controls"]["oracle"]
    )
