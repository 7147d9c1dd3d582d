import numpy as np

from advdet.training.lr_schedules import OneCycleSchedule


def test_one_cycle_schedule_peaks_at_two_fifths():
    schedule = OneCycleSchedule(1e-3, 50)
    expected = np.interp(np.arange(50) + 0.5, [0, 20, 50], [0, 1e-3, 0])
    np.testing.assert_allclose([schedule(step) for step in range(50)], expected, rtol=1e-4)
