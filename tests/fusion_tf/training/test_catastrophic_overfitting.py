import pytest

from fusion_tf.training.catastrophic_overfitting import ValidationScores, has_collapsed


@pytest.mark.parametrize(
    ("final_scores", "expected"),
    [((0.4, 0.05), True), ((0.4, 0.25), False), ((0.1, 0.05), False)],
    ids=["only PGD AP drops", "PGD AP is stable", "both attacked APs drop"],
)
def test_has_collapsed_requires_drop_only_under_pgd(final_scores, expected):
    history = [ValidationScores(1, 0.5, 0.4, 0.3), ValidationScores(2, 0.5, 0.4, 0.2)]
    assert has_collapsed([*history, ValidationScores(3, 0.5, *final_scores)]) == expected
    assert not has_collapsed([ValidationScores(1, 0.5, *final_scores)])
