"""Measures torch_cdist_safe beside its peers, forward and forward plus backward."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import torch

from torch_cdist_safe._native import C

from . import passes
from .accuracy import Reference, SearchReference
from .chunks import WALKS, report_chunks
from .kernel_times import kernel_times
from .launch_limit import SIGNALS, report_launch_limit
from .measure import measure
from .overhead import report_overhead
from .peers import OURS, PEERS
from .penalty import PENALTY_SHAPES, report_penalty
from .precompile import precompile
from .reductions import REDUCTIONS, report_reductions
from .report import Report
from .sweep import report_sweep
from .sweep_cases import random_cases
from .widths import report_widths
from .workloads import SIZES, TABLES, Table, Within, Workload

_BUDGET_SECONDS = {"cuda": 0.05, "cpu": 0.5}
_SWEEP_BUDGET_SECONDS = 0.02


class Job(NamedTuple):
    table: Table
    workload: Workload
    size: str


def _names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))} is not among {', '.join(known)}")
        return text.split(",")

    return names


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    rows = [row.name for table in TABLES.values() for row in table.rows]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, epilog="Lists take commas.")
    for option, known, default in (
        ("--tables", list(TABLES), "those for the GPU if there is one, or else cpu"),
        ("--rows", rows, "none beyond --tables"),
        ("--peers", [*PEERS, "none"], "each table's own"),
        ("--sizes", list(SIZES), "exact; odd is off by a few, and larger by a third"),
    ):
        parser.add_argument(option, type=_names_among(known), help=f"{', '.join(known)} (default: {default})")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help=f"for each timing (default: {_BUDGET_SECONDS})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the table to this file")
    parser.add_argument(
        "--one-thread",
        action="store_true",
        help="run backward on the calling thread, to show what waking another costs",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the cases and data of --sweep (default: 0)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="for --sweep (default: the GPU if there is one)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--kernels", action="store_true", help="instead list the GPU kernels of each row, with their times")
    mode("--once", action="store_true", help="instead run forward and backward once for each row, for a profiler")
    mode("--launch-limit", action="store_true", help="instead measure what the default launch_ms costs a long job")
    mode("--widths", action="store_true", help="instead compare the automatic choice with the direct kernels, by D")
    mode("--overhead", action="store_true", help="instead measure a tiny call, beside an empty Function")
    mode("--penalty", action="store_true", help="instead measure a gradient penalty, beside torch.cdist")
    mode("--reductions", action="store_true", help="instead measure kernel_matmul and logsumexp, beside their peers")
    mode("--chunks", action="store_true", help="instead compare cdist_chunks from host inputs with cdist, per pair")
    mode(
        "--sweep",
        type=_count,
        nargs="?",
        const=200,
        metavar="COUNT",
        help="instead compare random shapes, norms, dtypes and data with torch.cdist (default: 200 cases)",
    )
    return parser


def _jobs(tables: list[str], rows: list[str], sizes: list[str], with_baselines: bool) -> list[Job]:
    """The baselines are the rows and the size that the targets of the chosen ones refer to."""
    names = {*rows, *(row.name for name in tables for row in TABLES[name].rows)}
    if with_baselines:
        chosen = [row for table in TABLES.values() for row in table.rows if row.name in names]
        names |= {row.target.row for row in chosen if isinstance(row.target, Within)}
        sizes = ["exact", *sizes]
    return [
        Job(table, row.resized(resize), size)
        for table in TABLES.values()
        for row in table.rows
        for size, resize in SIZES.items()
        if row.name in names and size in sizes
    ]


def _compare(jobs: list[Job], peers: list[str] | None, budget: float | None, json_path: Path | None) -> None:
    def peers_of(job: Job) -> list[str]:
        names = [name for name in peers or job.table.peers if name != "none"]
        return [name for name in names if PEERS[name].searches == bool(job.workload.search)]

    precompile(
        [(name, job.workload, job.table.device) for job in jobs for name in peers_of(job) if PEERS[name].compiles]
    )
    report = Report(json_path)
    for job in jobs:
        table, workload, size = job
        inputs = workload.inputs(table.device)
        reference = SearchReference(inputs, workload) if workload.search else Reference(inputs, workload.p)
        results = {
            peer.label: measure(peer, workload, inputs, reference, budget or _BUDGET_SECONDS[table.device])
            for peer in (OURS, *(PEERS[name] for name in peers_of(job)))
        }
        report.add(table.title, workload, size, results)


def _run(options: argparse.Namespace, jobs: list[Job], best_device: str) -> None:
    if options.launch_limit:
        report_launch_limit(SIGNALS, "cuda")
    elif options.sweep:
        device = options.device or best_device
        cases = random_cases(options.sweep, options.seed, device)
        report_sweep(cases, options.seed, device, options.budget or _SWEEP_BUDGET_SECONDS, options.json)
    elif options.overhead:
        report_overhead(sorted({"cpu", best_device}), options.budget or 3.0)
    elif options.penalty:
        report_penalty(PENALTY_SHAPES[best_device], best_device, options.budget or _BUDGET_SECONDS[best_device])
    elif options.reductions:
        budget = options.budget or _BUDGET_SECONDS[best_device]
        report_reductions(REDUCTIONS[best_device], options.peers, best_device, budget)
    elif options.chunks:
        report_chunks(WALKS[best_device], best_device, options.budget or _BUDGET_SECONDS[best_device])
    elif options.widths:
        report_widths("cuda", options.budget or _BUDGET_SECONDS["cuda"])
    elif not (options.kernels or options.once):
        _compare(jobs, options.peers, options.budget, options.json)
    else:
        for table, workload, size in jobs:
            print(f"{workload.name}, {size}: {workload.sizes}", flush=True)
            if options.kernels:
                print("\n".join(kernel_times(workload)))
            else:
                passes.both(OURS.make(workload), workload.inputs(table.device))()
        if any(job.table.device == "cuda" for job in jobs):
            torch.cuda.synchronize()


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    best_device = "cuda" if C.cuda_version and torch.cuda.is_available() else "cpu"
    default_tables = [] if options.rows else [name for name, table in TABLES.items() if table.device == best_device]
    compares = not (options.kernels or options.once)
    jobs = _jobs(options.tables or default_tables, options.rows or [], options.sizes or ["exact"], compares)
    if options.device and not options.sweep:
        parser.error("--device is for --sweep")
    devices = {options.device} if options.sweep else {job.table.device for job in jobs}
    if best_device == "cpu" and ("cuda" in devices or options.launch_limit or options.widths):
        parser.error("this needs a GPU and a build with CUDA")
    if options.kernels and "cpu" in devices:
        parser.error("--kernels is for the rows that run on a GPU")
    with torch.autograd.set_multithreading_enabled(not options.one_thread):
        _run(options, jobs, best_device)


if __name__ == "__main__":
    main()
