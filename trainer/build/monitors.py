"""The callbacks that measure speed."""

import hashlib
import os
import socket
from pathlib import Path

from trainer.build.plan import Plan
from trainer.build.station import Desk, Station
from trainer.callbacks.cluster_monitor.monitor import ClusterMonitor
from trainer.callbacks.cluster_monitor.perf_logs import PerfLogs
from trainer.callbacks.cluster_monitor.probe import Probe
from trainer.callbacks.flops.census import Census
from trainer.callbacks.flops.meter import FlopsMeter
from trainer.callbacks.observer import Observer
from trainer.callbacks.outlet import Outlet
from trainer.callbacks.profiler.keeper import TraceKeeper
from trainer.callbacks.profiler.tracer import Profiler
from trainer.callbacks.prometheus.endpoint import Endpoint, check_port
from trainer.engine.callback import Callback
from trainer.errors import Problems
from trainer.rundir.files import why_unwritable
from trainer.spec.callbacks.monitors import ClusterMonitorSpec, PrometheusSpec
from trainer.spec.parallel import split_address


def check(plan: Plan, problems: Problems) -> None:
    wanted = plan.spec.callbacks
    for name in ("flops", "cluster_monitor", "prometheus"):
        spec = getattr(wanted, name)
        if spec and spec.dir and (reason := why_unwritable(Path(spec.dir))):
            problems.add(f"callbacks.{name}.dir", reason)
    if wanted.prometheus and isinstance(port := wanted.prometheus.port, int):
        with problems.collect():
            check_port(port)
    if profiler := wanted.profiler:
        if profiler.start > (last := plan.timeline.last_step):
            reason = f"The run ends at step {last:,}, before step {profiler.start:,}. Lower it."
            problems.add("callbacks.profiler.start", reason)
        if profiler.ranks != "all" and max(profiler.ranks) >= plan.ranks:
            reason = f"There is no such worker: the highest rank is {plan.ranks - 1}."
            problems.add("callbacks.profiler.ranks", reason)


def in_worker(station: Station) -> list[Callback]:
    plan, group, pulse, post = station.plan, station.group, station.pulse, station.post
    wanted, device = plan.spec.callbacks, station.learner.device
    callbacks: list[Callback] = []
    if wanted.flops and group.leads:
        callbacks.append(
            Census(
                spec=wanted.flops,
                run=plan.spec,
                model=plan.model,
                layout=plan.layout,
                task=plan.task,
                source=plan.dataset.train,
                timeline=plan.timeline,
                ranks=group.size,
                device=device,
                pulse=pulse,
                post=post,
            )
        )
    if wanted.profiler:
        callbacks.append(Profiler(wanted.profiler, group, device, pulse, post))
    if wanted.cluster_monitor:
        callbacks.append(Probe(group.size, pulse, post))
    return callbacks


def in_supervisor(desk: Desk) -> list[Observer]:
    plan, screen, emit = desk.plan, desk.screen, desk.emit
    wanted = plan.spec.callbacks
    observers: list[Observer] = []
    if flops := wanted.flops:
        files = _outlet(desk, "flops", flops.dir, "flops") if flops.rank_files else None
        observers.append(FlopsMeter(flops, plan.timeline.steps_per_epoch, screen, files, emit))
    if cluster := wanted.cluster_monitor:
        logs = _perf_logs(desk, cluster) if cluster.writes_logs else None
        observers.append(ClusterMonitor(cluster, plan.spec.parallel.pipeline, screen, logs, emit))
    if wanted.profiler:
        traces = _outlet(desk, "profiler", None, "profile")
        observers.append(TraceKeeper(wanted.profiler, traces, emit))
    if wanted.prometheus:
        observers.append(_exporter(desk, wanted.prometheus, [*observers]))
    return observers


def _outlet(desk: Desk, callback: str, chosen: str | None, in_run: str) -> Outlet:
    return Outlet(Path(chosen) if chosen else desk.run.path / in_run, callback, desk.emit)


def _perf_logs(desk: Desk, spec: ClusterMonitorSpec) -> PerfLogs:
    parallel = desk.plan.spec.parallel
    meeting = parallel.rendezvous
    host, number = split_address(meeting) if meeting else (socket.gethostname(), os.getpid())
    files = _outlet(desk, "cluster_monitor", spec.dir, "cluster")
    return PerfLogs(spec, parallel, f"{host}_{number}", files)


def _exporter(desk: Desk, spec: PrometheusSpec, others: list[Observer]) -> Observer:
    from trainer.callbacks.prometheus.exporter import Exporter

    file = endpoint = None
    if spec.writes_file:
        digest = hashlib.sha256(bytes(desk.run.known_as)).hexdigest()[:12]
        name = f"train-{digest}.prom" if spec.dir else "metrics.prom"
        file = _outlet(desk, "prometheus", spec.dir, "."), name
    if spec.port is not None:
        endpoint = Endpoint(0 if spec.port == "auto" else spec.port)
        desk.emit("serving_metrics", url=endpoint.url, message=f"Metrics are at {endpoint.url}")
    return Exporter(spec, desk.run, others, file, endpoint)
