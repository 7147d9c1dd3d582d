import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from advdet.training.perturbation_replay import PerturbationBuffer, ReplayConfig


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 4))
def test_buffer_tracks_offsets_per_image_from_zero(batch_size, replay_count, replay_interval):
    buffer = PerturbationBuffer(ReplayConfig((1,), replay_count, replay_interval), batch_size)
    use_counts = {}
    for positions in np.arange(20 * batch_size).reshape(20, -1):
        replayed_indices, fresh_indices = buffer.get_example_indices(positions)
        offsets = buffer.build_batch(None, None, positions).offsets
        assert offsets[:, 0].tolist() == [use_counts.get(index, 0) for index in replayed_indices]
        assert not set(fresh_indices) & set(use_counts)
        use_counts |= dict(zip(replayed_indices, offsets[:, 0] + 1, strict=True))
        buffer.store_offsets(positions, offsets + 1)
    assert max(use_counts.values()) == replay_count
