"""Simulated time, and the processes and streams that live in it."""

import heapq
import itertools
import random
from collections import deque


class Clock:
    def __init__(self, seed):
        self.now = 0.0
        self.rng = random.Random(seed)
        self._due = []
        self._order = itertools.count()

    def at(self, time, call, *args):
        heapq.heappush(self._due, (time, next(self._order), call, args))

    def after(self, delay_s, call, *args):
        self.at(self.now + delay_s, call, *args)

    def advance(self):
        self.now, _, call, args = heapq.heappop(self._due)
        call(*args)


class Process:
    """Does nothing once dead. What falls due while it is frozen happens, in order, when it wakes."""

    def __init__(self, clock):
        self.clock = clock
        self.alive = True
        self.frozen = False
        self._backlog = deque()

    def do(self, call, *args):
        if self.frozen:
            self._backlog.append((call, args))
        elif self.alive:
            call(*args)

    def after(self, delay_s, call, *args):
        self.clock.after(delay_s, self.do, call, *args)

    def wake(self):
        self.frozen = False
        while self._backlog and not self.frozen:
            call, args = self._backlog.popleft()
            self.do(call, *args)


class Stream(Process):
    """One direction of a gRPC stream: in order, sometimes late, and frozen by a cut."""

    def __init__(self, clock, lateness_s):
        super().__init__(clock)
        self._lateness_s = lateness_s
        self._clear_at = 0.0

    def send(self, receive, *args):
        draw = self.clock.rng.random()
        delay_s = 0.001 + (draw * 10 * self._lateness_s if draw < 0.1 else 0)
        self._clear_at = max(self._clear_at, self.clock.now + delay_s)
        self.clock.at(self._clear_at, self.do, receive, *args)
