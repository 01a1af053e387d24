from types import SimpleNamespace

import pytest

from jtrain.contract.terms import MetricAccumulator
from jtrain.training import step_meter

REPORT = SimpleNamespace(terms={}, gradient_norm=1.0, skipped_in_a_row=0, skipped=0, learning_rate=0.1)


@pytest.mark.parametrize(("share", "warnings"), [(0.09, 0), (0.12, 1), (0.9, 1)])
def test_a_run_that_waits_for_data_over_a_tenth_of_the_time_says_so_once(share, warnings, messages, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(step_meter, "time", clock)
    meter = step_meter.StepMeter(MetricAccumulator(), workers=3)
    # The wait for the first batch, which the compiler overlaps, does not count.
    meter.add_wait(500)
    clock.now += 600
    meter.restart_clock()
    for _ in range(100):
        meter.add_wait(share)
        clock.now += 1
        meter.add(REPORT, examples=8)
    assert meter.row()["data_wait"] == pytest.approx(share)
    assert messages.text.count(f"{share:.0%} of its time waiting for data") == warnings
    assert messages.text.count("--config.data.workers above 3") == warnings
