"""The GPU's timer, against a made-up device whose clock each piece of work advances."""

from types import SimpleNamespace

import pytest
import torch

from phalanx.kernels.tuning import timer

FLUSH_S, CALL_S, LAUNCH_S = 40e-6, 10e-6, 5e-6


@pytest.fixture
def device(monkeypatch):
    device = SimpleNamespace(now=0.0, capturing=None, resets=0)

    def work(seconds):
        if device.capturing:
            device.capturing.seconds += seconds
        else:
            device.now += seconds
        return torch.ones(1)

    class Graph:
        seconds = LAUNCH_S

        def capture_begin(self, capture_error_mode):
            device.capturing = self

        def capture_end(self):
            device.capturing = None

        def replay(self):
            work(self.seconds)

        def reset(self):
            device.resets += 1

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = device.now

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    h100 = SimpleNamespace(L2_cache_size=64, memory_clock_rate=2_619_000, memory_bus_width=5120, major=8, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: h100)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    device.work, device.timer = work, timer.GpuTimer(torch.device("cpu"), torch.float32)
    device.timer._buffer = SimpleNamespace(sum=lambda: work(FLUSH_S), clone=lambda: None)
    return device


@pytest.mark.parametrize("is_replayed", [False, True])
def test_neither_the_flush_nor_a_graphs_launch_counts(device, is_replayed):
    times, result = device.timer.measure(lambda: device.work(CALL_S), is_replayed)
    assert times == pytest.approx([CALL_S] * 5) and result == 1


def test_a_capture_that_fails_is_ended_and_its_graph_freed(device):
    with pytest.raises(ZeroDivisionError):
        device.timer.measure(lambda: 1 / 0, True)
    assert (device.capturing, device.resets) == (None, 2)


def test_the_bandwidth_of_an_h100_follows_from_its_attributes(device, monkeypatch):
    monkeypatch.setattr(timer, "_PEAK_SIDE", 8)
    monkeypatch.setattr(device.timer, "_time", lambda run: [2, 1])
    card = device.timer.limits()
    assert (round(card.bytes_per_s / 1e9), card.flops_per_s) == (3352, 1024)
