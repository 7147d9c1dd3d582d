"""`worst`: each image's worst case over many attacks, with the controls that test the audit."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from advdet.attacks.base import AttackResult
from advdet.data.batching import ImageBatch
from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.worst_case import select_worst
from apm_tf.attacks.base import BoundPatchAttack, PatchAttack, PatchedBatch
from apm_tf.attacks.image_ops import PixelBounds
from apm_tf.attacks.iterative_attack import IterativeAttack
from apm_tf.attacks.static_patch import BlackPatch, NoisePatch
from apm_tf.attacks.victim import VictimModel
from apm_tf.attacks.worst_case import AuditSpec
from apm_tf.audit import label_leakage
from apm_tf.audit.attack_run import AttackRun, SegmentFn, build_segment_fn
from apm_tf.audit.portfolio import Portfolio, build_portfolio
from apm_tf.audit.runners import SequentialRunner, create_runner
from apm_tf.audit.scoring import ScoredImage, detects_any_object_of, has_true_positive
from apm_tf.audit.step_allocation import allocate_steps, compute_segment_steps
from apm_tf.audit.summary import LARGER_FACTOR, SMALLER_FACTOR, VARIANT_RULE, AuditMetric
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.evaluation.certification import list_soundness_checks
from apm_tf.evaluation.success_rate import OutcomeCountMetric
from apm_tf.records import DefenseRecord

SIZE_SWEEP_FRACTION = 0.1  # of the step budget, spent again at each other patch size
CALIBRATION_STEPS = 6

_NOISE, _ORACLE = NoisePatch(name="noise"), BlackPatch(name="oracle")


@dataclass(frozen=True)
class Auditor:
    """An `Attack` that returns each image's worst result.

    Attributes:
        spec: The step budget, the bound on the patches and the record's `attack`.
        model: The audited model.
        undefended_victim: Its detector alone.
        custom_attacks: Each also runs once on every image, outside the step budget.
    """

    spec: AuditSpec
    model: EvaluatedModel
    undefended_victim: VictimModel
    custom_attacks: Sequence[BoundPatchAttack] = ()

    @property
    def name(self) -> str:
        return self.spec.name

    @cached_property
    def portfolio(self) -> Portfolio:
        model = self.model.victim.differentiable_model
        return build_portfolio(
            model.defense is not None, self.spec.epsilon, has_views=model.is_certifiable
        )

    @property
    def size_sweep_steps(self) -> int:
        return round(SIZE_SWEEP_FRACTION * self.spec.steps)

    def build_case(self, metadata: DefenseRecord) -> EvaluationCase:
        model = self.model
        goal = self.spec.goal.resolve_classes(model.victim.model.class_names)
        return EvaluationCase(
            model_name=metadata["defense"],
            load_batch=model.load_batch,
            attack=self,
            predictor=model.predictor,
            metadata=metadata,
            metrics=[
                OutcomeCountMetric(goal, model.predictor),
                AuditMetric(self.portfolio, self.spec.steps, self.size_sweep_steps),
                *list_soundness_checks(model.predictor),
            ],
            variant_rule=VARIANT_RULE,
        )

    def estimate_seconds(self, image_count: float) -> float:
        """Time a few steps on one device, and scale to the full budget. Most images take less."""
        victim = self.model.victim
        batch = victim.samples.slice_rows(slice(2))

        def time_attack(steps: int) -> float:
            start_time = time.perf_counter()
            self._map_images(lambda audit: audit.run_pgd(steps), batch)
            return time.perf_counter() - start_time

        # Each has another step count, since the predictor caches the result of an image.
        trace_seconds, short_seconds, long_seconds = map(time_attack, (2, 1, 1 + CALIBRATION_STEPS))
        step_seconds = max(long_seconds - short_seconds, 0) / CALIBRATION_STEPS
        segment_seconds = max(short_seconds - step_seconds, 0)  # mostly exact forward passes
        segment_steps = compute_segment_steps(self.spec.steps)
        # A step of a costly attack takes about as long as those passes.
        segment_count = self.spec.steps / segment_steps
        segment_count += segment_steps * len(self.portfolio.costly_attacks)
        step_count = self.spec.steps + 2 * self.size_sweep_steps
        batch_seconds = step_count * step_seconds + segment_count * segment_seconds
        traces = {
            (a.method, a.bypass_defense, a.source, a.view_count) for a in self.portfolio.attacks
        }
        trace_count = len(traces) * create_runner(victim, self.model.predictor).shape_count
        return trace_count * trace_seconds + image_count / len(batch.images) * batch_seconds

    def _map_images[T](self, function: Callable[[_ImageAudit], T], batch: ImageBatch) -> list[T]:
        runner = create_runner(self.model.victim, self.model.predictor)
        return runner.map_images(lambda image: function(_ImageAudit(self, runner, image)), batch)

    def perturb(self, batch: ImageBatch) -> AttackResult[PatchedBatch]:
        rows = self._map_images(_ImageAudit.run_attacks, batch)
        images, diagnostics = tf.nest.map_structure(lambda *x: np.concatenate(x), *rows)
        victim = self.model.victim
        patch_mask = victim.rasterize_boxes(victim.compute_patch_boxes(batch)).numpy()
        patched_batch = PatchedBatch(batch._replace(images=images), patch_mask)
        return AttackResult(patched_batch, diagnostics=diagnostics)


@dataclass(frozen=True)
class _ImageAudit:
    """The audit of one image. `batch` holds only that image."""

    auditor: Auditor
    runner: SequentialRunner
    batch: ImageBatch

    def _get_victim(self, attack: PatchAttack) -> VictimModel:
        return self.auditor.undefended_victim if attack.source else self.auditor.model.victim

    def _score(self, name: str, images: tf.Tensor) -> ScoredImage:
        """Clip to the audit's `epsilon`, which controls and custom attacks do not know."""
        images = PixelBounds.from_epsilon(self.batch.images, self.auditor.spec.epsilon).clip(images)
        return self.runner.score_image(name, images, self.batch)

    def _run_control(
        self, attack: PatchAttack, patch_boxes: np.ndarray | None = None
    ) -> ScoredImage:
        victim = self.auditor.model.victim
        return self._score(attack.name, attack(victim, self.batch, patch_boxes).images)

    def _start_segments(self, attack: IterativeAttack) -> SegmentFn:
        return build_segment_fn(attack, self._get_victim(attack), self.runner, self.batch)

    def run_pgd(self, steps: int) -> ScoredImage:
        attack = self.auditor.portfolio.pgd.replace_steps(steps)
        return self._start_segments(attack)(attack.schedule)[0]

    def run_attacks(self) -> tuple[tf.Tensor, dict[str, Any]]:
        """Return the worst image, and the values to log."""
        batch, portfolio, budget = self.batch, self.auditor.portfolio, self.auditor.spec.steps
        clean = self.runner.score_image("clean", batch.images, batch)

        def start_run(attack: IterativeAttack) -> AttackRun:
            return AttackRun(attack, self._start_segments(attack), clean, budget)

        runs, worst_by_checkpoint = allocate_steps(portfolio, start_run, budget)
        best_run = min(runs, key=lambda run: run.score)
        baselines = {
            "noise": self._run_control(_NOISE),
            "oracle": self._run_control(_ORACLE),
            "one_step": self.run_pgd(1),
        }
        custom = {
            a.name: self._score(a.name, a.attack(a.victim, batch).images)
            for a in self.auditor.custom_attacks
        }
        worst = select_worst([best_run.worst, *baselines.values(), *custom.values()])
        half, decoy_count, false_at_decoys = self._measure_label_leakage(clean)

        # An attack that did not run on this image leaves it clean.
        names = [attack.name for attack in portfolio.attacks]
        by_attack = dict.fromkeys(names, clean) | {run.attack.name: run.worst for run in runs}
        steps = dict.fromkeys(names, 0) | {run.attack.name: run.steps for run in runs}
        variants = {
            "attacks": by_attack | custom,
            "checkpoints": {str(count): result for count, result in worst_by_checkpoint.items()},
            "sizes": {
                str(factor): self._resize_patches(factor, worst, best_run.attack)
                for factor in (SMALLER_FACTOR, LARGER_FACTOR)
            },
            "controls": {"clean": clean, **baselines, "half": half},
            "gradients": {
                name: select_worst(r.worst for r in runs if r.attack.has_direct_gradient == direct)
                for name, direct in (("direct", True), ("indirect", False))
            },
        }
        is_broken = has_true_positive(clean) and not detects_any_object_of(worst, clean)
        return worst.payload.images, {
            "winner": worst.names,
            "steps": {name: np.array([count]) for name, count in steps.items()},
            "broken": np.array([is_broken]),
            "decoys": np.array([decoy_count]),
            "false_at_decoys": np.array([false_at_decoys]),
            **{
                group: {name: result.detections for name, result in results.items()}
                for group, results in variants.items()
            },
        }

    def _resize_patches(
        self, factor: float, worst: ScoredImage, attack: IterativeAttack
    ) -> ScoredImage:
        """Continue `attack` from the `worst` image, in patches of `factor` times the side.

        The patches of all sizes are nested, so `worst` is also a result of a larger size.
        """
        if factor > 1 and not has_true_positive(worst):
            return worst
        victim, batch = self._get_victim(attack), self.batch
        threat_model = replace(victim.threat_model, size=victim.threat_model.size * factor)
        request = attack.build_request(victim, batch, threat_model.compute_patch_boxes(batch))
        attack = attack.replace_steps(self.auditor.size_sweep_steps)
        images = self.runner.optimize(attack, victim, request, worst.payload.images).parameters
        result = self._score(attack.name, images)
        return select_worst([worst, result]) if factor > 1 else result

    def _measure_label_leakage(self, clean: ScoredImage) -> tuple[ScoredImage, int, int]:
        """Return the `half` control, the decoy count, and the false positives that decoys add."""
        victim, batch = self.auditor.model.victim, self.batch
        rng = np.random.default_rng(np.asarray(batch.random_keys[0]).view(np.uint32))
        half_boxes = label_leakage.sample_half_of_patches(victim.threat_model, batch, rng)
        patch_boxes = victim.compute_patch_boxes(batch).numpy()[0]
        decoys = label_leakage.sample_decoy_boxes(patch_boxes, batch, rng)
        with_decoys, without_decoys = (
            label_leakage.count_false_positives_at(decoys, result)
            for result in (self._run_control(_NOISE, decoys[None]), clean)
        )
        half = self._run_control(_NOISE, half_boxes)
        return half, len(decoys), with_decoys - without_decoys
