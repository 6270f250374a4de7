"""The kinds of frame between a shard's service and its worker. Each holds a protobuf message."""

import enum


class Kind(enum.IntEnum):
    CONTROL = 0
    """A ControlRequest to the worker, or a WorkerStatus from it."""
    STEP = 1
    """A StepRequest to the worker, or a StepResponse from it."""
