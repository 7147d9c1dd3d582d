import numpy as np
from attack_helpers import OBJECT_BOXES, compute_patch_mask, run_attack
from factories import build_random_batch
from PIL import Image

BATCH = build_random_batch(*OBJECT_BOXES)


def test_file_patch_is_stretched_over_each_box(tmp_path):
    Image.new("RGB", (300, 200), (255, 0, 51)).save(tmp_path / "a@b:C.png")
    expected = np.where(compute_patch_mask(BATCH), [1, 0, 0.2], BATCH.images)
    actual = run_attack(f"patch:{tmp_path}/a@b:C.png", BATCH).images
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_oracle_patch_is_black():
    expected = np.where(compute_patch_mask(BATCH), 0, BATCH.images)
    np.testing.assert_array_equal(run_attack("oracle", BATCH).images, expected)
