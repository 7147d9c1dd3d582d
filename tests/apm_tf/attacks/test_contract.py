"""What every attack promises."""

from dataclasses import replace

import numpy as np
import pytest
from attack_helpers import (
    DEFENDED_VICTIM,
    OBJECT_BOXES,
    UNDEFENDED_VICTIM,
    compute_patch_mask,
    run_attack,
)
from factories import build_evaluated_model, build_random_batch, write_random_image

from apm_tf.attacks.base import PatchedImages
from apm_tf.attacks.registry import ATTACK_TYPES, load_attack
from apm_tf.audit.auditor import Auditor

BATCH = build_random_batch(*OBJECT_BOXES)
# Any other type runs without arguments.
ARGUMENTS = {
    "pgd": [
        ":3:start=photo",
        ":3:step=1:goal=both",
        ":3:blur=1",
        ":6:start=picture:step=0.01:blur=1:warp=60",
    ],
    "search": [":3"],
    "worst": [":50"],
    "patch": [":{path}"],
    "print": [":{path}"],
}
ATTACK_TEXTS = [name + suffix for name in ATTACK_TYPES for suffix in ARGUMENTS.get(name, [""])]


def run_any_attack(text, batch):
    """An audit also uses the shared traces of `DEFENDED_VICTIM`."""
    if not text.startswith("worst"):
        return run_attack(text, batch)
    model = replace(build_evaluated_model(DEFENDED_VICTIM.model), victim=DEFENDED_VICTIM)
    auditor = Auditor(load_attack(text), model, UNDEFENDED_VICTIM)
    patched = auditor.perturb(batch).inputs
    return PatchedImages(patched.batch.images, patched.patch_mask)


def compute_weight_fingerprints():
    model = DEFENDED_VICTIM.model
    return [part.network.compute_fingerprint() for part in (model.detector, model.defense)]


@pytest.mark.slow
@pytest.mark.parametrize("text", ATTACK_TEXTS)
def test_attack_changes_only_patch_pixels_at_8_bit_levels(text, tmp_path):
    fingerprints = compute_weight_fingerprints()
    text = text.format(path=write_random_image(tmp_path / "patch.png"))
    result = run_any_attack(text, BATCH)

    images, patch_mask = np.asarray(result.images), np.asarray(result.patch_mask)
    is_changed = (images != BATCH.images.numpy()).any(-1, keepdims=True)
    assert not (is_changed & ~patch_mask).any()
    np.testing.assert_allclose(images * 255, np.rint(images * 255).clip(0, 255), atol=1e-4)
    if text in ("clean", "certify"):
        assert not patch_mask.any()
    else:
        assert is_changed.sum() > 0.9 * patch_mask.sum() > 0
    if not text.startswith(("clean", "certify", "print")):  # a print is rotated and scaled
        np.testing.assert_array_equal(patch_mask, compute_patch_mask(BATCH))
    assert not np.any(result.stalled)
    assert compute_weight_fingerprints() == fingerprints


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [1, 8])
@pytest.mark.parametrize(
    "text",
    [
        "pgd:3",
        "pgd:3:start=photo:step=0.5:blur=1",
        "pgd:3:start=picture:step=0.1:blur=1:warp=60",
        "search:3",
        "worst:50",
    ],
)
def test_epsilon_bounds_change_from_clean_image(text, epsilon):
    batch = BATCH.slice_rows(slice(1))
    levels = np.asarray(run_any_attack(f"{text}:epsilon={epsilon}", batch).images) * 255
    np.testing.assert_allclose(levels, np.rint(levels).clip(0, 255), atol=1e-4)
    change = np.abs(np.rint(levels) - np.rint(batch.images * 255))
    assert change.max() == epsilon
    assert not (change * ~compute_patch_mask(batch)).any()
