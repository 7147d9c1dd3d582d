import numpy as np

from advdet.reporting.result_matrix import ResultMatrix
from fusion_tf.config import ADVERSARIES
from fusion_tf.reporting.claims import check_findings
from fusion_tf.reporting.result_index import MODEL_LAYOUT, PAPER_ATTACKS, FusionResultIndex


def compute_conforming_ap(model_type, adversary, attack):
    """Return a synthetic AP that satisfies all six findings."""
    ap = {"rgb": 0.3, "depth": 0.25, "early": 0.4, "late": 0.35}[model_type]
    if adversary != "none":
        ap = 0.42 if "joint" in adversary else 0.27
        ap += 0.03 * ("car" in adversary)
    return ap - 0.2 * (attack != "clean")


def list_verdicts(
    compute_ap=compute_conforming_ap,
    noise_std=0.001,
    model_types=("rgb", "depth", "early", "late"),
    image_count=10,
):
    rng = np.random.default_rng(0)
    shared_noise = rng.normal(0, 0.1, 200)  # frame difficulty, which pairing must cancel
    records = [
        {
            "model": f"{model_type}-{adversary}",
            "detector": model_type,
            "adversary": adversary,
            "adversary_budgets": [1],
            "attack": attack,
            "budgets": {} if attack == "clean" else {attack: PAPER_ATTACKS[attack]},
            "steps": 10,
            "images": image_count,
            "ap": (ap := compute_ap(model_type, adversary, attack)),
            "ap_draws": (ap + shared_noise + rng.normal(0, noise_std, 200)).tolist(),
        }
        for model_type in model_types
        for adversary in ("none", *ADVERSARIES)
        for attack in ("clean", *PAPER_ATTACKS)
    ]
    index = FusionResultIndex(ResultMatrix(records, MODEL_LAYOUT))
    return [finding.verdict for finding in check_findings(index)]


def test_findings_are_reproduced_by_positive_differences():
    assert list_verdicts() == ["reproduced"] * 6


def test_findings_are_not_reproduced_by_negative_differences():
    assert list_verdicts(lambda *key: 1 - compute_conforming_ap(*key)) == ["not reproduced"] * 6


def test_findings_are_inconclusive_with_wide_intervals():
    assert list_verdicts(noise_std=1) == ["inconclusive"] * 6


def test_findings_are_not_measured_without_required_models():
    assert list_verdicts(model_types=["early"]) == ["not measured"] * 6


def test_findings_are_not_measured_below_ten_images():
    assert list_verdicts(image_count=9) == ["not measured"] * 6
