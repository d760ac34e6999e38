"""Building the callbacks that measure speed."""

import hashlib
import os
import socket
from pathlib import Path

from trainer.builder.contexts import SupervisorContext, WorkerContext
from trainer.builder.plan import Plan
from trainer.callbacks.cluster_monitor.monitor import ClusterMonitor
from trainer.callbacks.cluster_monitor.perf_logs import PerfLogs
from trainer.callbacks.cluster_monitor.probe import Probe
from trainer.callbacks.flops.counter import FlopsCounter
from trainer.callbacks.flops.meter import FlopsMeter
from trainer.callbacks.observer import Observer
from trainer.callbacks.output_folder import OutputFolder
from trainer.callbacks.profiler.trace_writer import TraceWriter
from trainer.callbacks.profiler.tracer import Profiler
from trainer.callbacks.prometheus.endpoint import Endpoint, check_port
from trainer.engine.callback import Callback
from trainer.errors import Problems
from trainer.rundir.files import why_unwritable
from trainer.schema.callbacks.monitors import ClusterMonitorSpec, PrometheusSpec
from trainer.schema.parallel import split_address


def check(plan: Plan, problems: Problems) -> None:
    """Refuse settings of these callbacks that do not fit the built run or this host."""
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


def in_worker(context: WorkerContext) -> list[Callback]:
    """Build the parts that measure."""
    plan, group, heartbeat, post = context.plan, context.group, context.heartbeat, context.post
    wanted, device = plan.spec.callbacks, context.learner.device
    callbacks: list[Callback] = []
    if wanted.flops and group.is_leader:
        callbacks.append(
            FlopsCounter(
                spec=wanted.flops,
                run=plan.spec,
                model=plan.model,
                layout=plan.layout,
                task=plan.task,
                source=plan.dataset.train,
                timeline=plan.timeline,
                ranks=group.size,
                device=device,
                heartbeat=heartbeat,
                post=post,
            )
        )
    if wanted.profiler:
        callbacks.append(Profiler(wanted.profiler, group, device, heartbeat, post))
    if wanted.cluster_monitor:
        callbacks.append(Probe(group.size, heartbeat, post))
    return callbacks


def in_supervisor(context: SupervisorContext) -> list[Observer]:
    """Build the parts that report."""
    plan, screen, emit = context.plan, context.screen, context.emit
    wanted = plan.spec.callbacks
    observers: list[Observer] = []
    if flops := wanted.flops:
        files = _output_folder(context, "flops", flops.dir, "flops") if flops.rank_files else None
        observers.append(FlopsMeter(flops, plan.timeline.steps_per_epoch, screen, files, emit))
    if cluster := wanted.cluster_monitor:
        logs = _perf_logs(context, cluster) if cluster.writes_logs else None
        observers.append(ClusterMonitor(cluster, plan.spec.parallel.pipeline, screen, logs, emit))
    if wanted.profiler:
        traces = _output_folder(context, "profiler", None, "profile")
        observers.append(TraceWriter(wanted.profiler, traces, emit))
    if wanted.prometheus:
        observers.append(_exporter(context, wanted.prometheus, [*observers]))
    return observers


def _output_folder(
    context: SupervisorContext, callback: str, chosen: str | None, in_run: str
) -> OutputFolder:
    return OutputFolder(
        Path(chosen) if chosen else context.run.path / in_run, callback, context.emit
    )


def _perf_logs(context: SupervisorContext, spec: ClusterMonitorSpec) -> PerfLogs:
    parallel = context.plan.spec.parallel
    meeting = parallel.rendezvous
    host, number = split_address(meeting) if meeting else (socket.gethostname(), os.getpid())
    files = _output_folder(context, "cluster_monitor", spec.dir, "cluster")
    return PerfLogs(spec, parallel, f"{host}_{number}", files)


def _exporter(context: SupervisorContext, spec: PrometheusSpec, others: list[Observer]) -> Observer:
    from trainer.callbacks.prometheus.exporter import Exporter

    file = endpoint = None
    if spec.writes_file:
        digest = hashlib.sha256(bytes(context.run.known_as)).hexdigest()[:12]
        name = f"train-{digest}.prom" if spec.dir else "metrics.prom"
        file = _output_folder(context, "prometheus", spec.dir, "."), name
    if spec.port is not None:
        endpoint = Endpoint(0 if spec.port == "auto" else spec.port)
        context.emit("serving_metrics", url=endpoint.url, message=f"Metrics are at {endpoint.url}")
    return Exporter(spec, context.run, others, file, endpoint)
