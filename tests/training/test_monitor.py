import logging

from segtrain.checkpoint import Progress
from segtrain.runtime.console import duration
from segtrain.training.monitor import Interval, Monitor


def test_the_time_left_follows_the_steps_after_the_slow_first_ones(tmp_path, caplog):
    progress = Progress(epoch_samples=10)
    monitor = Monitor(tmp_path, progress, shown=False)
    with caplog.at_level(logging.INFO, "segtrain"):
        for progress.elapsed, done in ((90, 0.01), (92, 0.02)):
            monitor.show_steps(Interval({"mask": 1.0}, 1.0, 0.1, 0.0), done)
    first, second = caplog.messages
    assert "left" not in first and second.endswith(f"{duration(196)} left")
