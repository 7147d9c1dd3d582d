import numpy as np

from advdet.data.datasets.simulated import read_driving


def test_sensors_degrade_independently():
    conditions = set()
    for entry in read_driving("val").entries[:30]:
        is_image_dark = np.mean(entry.load().image) < 40
        point_counts = np.histogram(entry.load_point_cloud().pixels[:, 0], 16, (0, 256))[0]
        is_sector_missing = point_counts.min() < 0.1 * np.median(point_counts)
        conditions.add((is_image_dark, is_sector_missing))
    assert {(True, False), (False, True), (False, False)} <= conditions
