"""Every scorer uses a device from one thread."""

import pytest
from test_device_batches import device, one_torch_thread, tensor_threads  # noqa: F401


@pytest.mark.parametrize("method", ["plda", "ud", "ud-exact", "rs-sd"])
def test_scoring_uses_the_device_from_one_thread(device, tensor_threads, system, testing, method):  # noqa: F811
    recordings, settings = testing[:3], {"scoring.uncertainty": "posterior", "scoring.cohort_top": 10}
    trials = [(first.id, second.id) for first in recordings for second in recordings]
    system.score(recordings, trials, method=method, settings=settings, calibrated=False, device=device)
    assert len(tensor_threads) == 1
