"""A shard's service around the real Keeper, and the scheduler's link to it."""

from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.group import events
from phalanx.scheduler.group.faults import Cause
from phalanx.shard.service.keeper import Keeper
from tests.simulation.clock import Process, Stream
from tests.simulation.model import garbage
from tests.simulation.worker import Worker


class Link:
    """Four streams, each in order but not in step with the others."""

    def __init__(self, host, epoch, on_event, on_result):
        self.epoch = epoch
        self.service = None
        self.streams = [Stream(host.clock, host.cluster.lateness_s) for _ in range(4)]
        self._commands, self._heartbeats, self._steps, self._results = self.streams
        self._host = host
        self._on_event = on_event
        self._on_result = on_result
        self._open = True
        self._lost_last = False
        host.clock.after(0.02, self._attach)

    def _attach(self):
        service = self._host.service
        if not self._open:
            return
        if service.alive and not service.frozen and not self._host.cut:
            self.service = service
            service.attach(self)
        elif self._host.cluster.remote or (service.alive and not service.frozen):
            self._host.clock.after(0.1, self._attach)
        else:
            self.sever()

    def command(self, request):
        if request.WhichOneof("command") in ("abort", "start"):
            # Losing one is no fault: the next heartbeat repeats an Abort, and a Start is sent again.
            self._lost_last = not self._lost_last and self._host.cluster.loses()
            if self._lost_last:
                return
        self._commands.send(self.service.do, self.service.obey, self, request)

    def step(self, step):
        self._steps.send(self.service.do, self.service.take_step, self, step)

    def heartbeat(self, response):
        self._heartbeats.send(self._on_event, events.Heartbeat(self._host.index, self._host.address, response))

    def result(self, result):
        self._results.send(self._on_result, self._host.index, result)

    def sever(self):
        self._heartbeats.send(self._on_event, events.Lost(self._host.index, Cause.DISCONNECTED, "the connection broke"))

    def close(self):
        self._open = False
        for stream in self.streams:
            stream.alive = False
        if self.service and not self._host.cut:
            self.service.after(0.001, self.service.detach, self)


class Service(Process):
    def __init__(self, host):
        super().__init__(host.clock)
        self.host = host
        self.link = None
        self._news = False
        self._lost_last = False
        self._peers = []
        self._workers = 0
        self._back_after_s = 0
        self.keeper = Keeper(self)

    @property
    def worker(self):
        return self.keeper.worker

    def die(self):
        self.alive = False
        self.worker.die("was killed by SIGKILL")
        self.host.cluster.on_service_died(self.host)
        if self.link:
            self.link.sever()

    def terminate(self, back_after_s):
        self._back_after_s = back_after_s
        self.keeper.leave()
        self.after(30 if self.link else 0, self._stop)

    def _stop(self):
        self.die()
        self.clock.after(self._back_after_s, self.host.start_service)

    def attach(self, link):
        self.link = link
        self.keeper.attach(link.epoch, pb.Attach())
        self._beat_regularly(link)

    def detach(self, link):
        if link is self.link:
            self.link = None
            self._stop() if self.keeper.is_leaving else self.keeper.detach()

    def obey(self, link, request):
        if link is self.link:
            self.keeper.obey(request)

    def take_step(self, link, step):
        if link is self.link:
            take = self.worker.take_store_job if step.HasField("store_job") else self.worker.jobs.take_step
            self.worker.do(take, step)

    def on_store_result(self, result):
        if self.link:
            self.link.result(result)

    def on_step(self, result, step):
        if self.link and not self.host.spring("wire"):
            self.link.result(result)
            if self.host.cluster.loses():
                self.link.result(self._stale(garbage(step)))

    def _stale(self, result):
        """As from an earlier epoch or run, and with the number of a step that is in flight now."""
        if self.clock.rng.random() < 0.5:
            result.epoch.number -= 1
        else:
            result.epoch.run_id = "earlier"
        self.host.cluster.stale_results += 1
        return result

    def new_worker(self):
        self._workers += 1
        return Worker(self, pid=100 * self.host.index + self._workers)

    def watch_peers(self, load):
        self._peers = self.host.cluster.reachable(self.host, load.peers) if load else []

    def on_news(self):
        if not self._news:
            self._news = True
            self.after(0.0005, self._beat)

    def _beat_regularly(self, link):
        if link is self.link:
            self._lost_last = not self._lost_last and self.host.cluster.loses()
            if not self._lost_last:
                self._beat()
            self.after(self.host.cluster.config.recovery.heartbeat_interval_s, self._beat_regularly, link)

    def _beat(self):
        self._news = False
        if self.link:
            unreachable = [rank for rank, peer in self._peers if not self.host.reaches(peer)]
            self.link.heartbeat(self.keeper.heartbeat(unreachable))
