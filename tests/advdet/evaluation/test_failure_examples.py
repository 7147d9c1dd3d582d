from hypothesis import given
from hypothesis import strategies as st

from advdet.evaluation.failure_examples import FAILURE_EXAMPLE_COUNT, FailureExampleTracker


@given(st.lists(st.integers(0, 6), max_size=30), st.integers(0, 30), st.randoms())
def test_tracker_keeps_figures_of_most_harmed_in_any_order_across_resume(harms, split, random):
    results = [{"place": index, "notes": {"harm": harm}} for index, harm in enumerate(harms)]
    random.shuffle(results)
    saved_indices = set()
    for earlier, later in ([], results[:split]), (results[:split], results[split:]):
        tracker = FailureExampleTracker(earlier, saved_indices.remove)
        for result in later:
            tracker.update(result, lambda index=result["place"]: saved_indices.add(index))
    ranked = sorted((index for index, harm in enumerate(harms) if harm), key=lambda i: -harms[i])
    assert saved_indices == set(ranked[:FAILURE_EXAMPLE_COUNT])
