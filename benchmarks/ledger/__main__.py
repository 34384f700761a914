"""What the ledger costs, measured from outside through a real service. Needs Linux.

Time is the CPU time of the service's process, except where a table says "wait".
"""

import argparse
import resource

from benchmarks.ledger import crowd, job, marks, pauses, rows, throughput

WORKLOADS = {
    "crowd": crowd.report,
    "memory": rows.report_memory,
    "pauses": pauses.report,
    "throughput": throughput.report,
    "filter": rows.report_filter,
    "job": job.report,
    "marks": marks.report,
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.ledger", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", default=list(WORKLOADS), help="the workloads to run")
    add("--seconds", type=float, default=2, help="crowd, throughput, filter: how long to time each case")
    add("--patience", type=float, default=60, help="crowd, job: seconds after which a slow case is given up")
    add("--blocked", type=int, nargs="+", default=[1000, 10_000], help="crowd: blocked callers")
    add("--kinds", nargs="+", default=list(crowd.KINDS), choices=crowd.KINDS, help="crowd: what they wait for")
    add("--rows", type=int, default=500_000, help="memory, pauses: rows in the partition")
    add("--batches", type=int, nargs="+", default=[1, 8, 50], help="throughput: rows in a call")
    add("--ready", type=int, default=100_000, help="filter: ready rows")
    add("--workers", type=int, nargs="+", default=[1000, 4000, 8000], help="job: workers that generate")
    add("--worker-rows", type=int, default=8, choices=[1, 2, 4, 8], help="job: rows in a rollout or reward call")
    add("--staleness", type=int, default=2, help="job: the gate's max_staleness; a lower one blocks more workers")
    add("--job-seconds", type=float, default=20, help="job: how long to time each size")
    add("--marked-rows", type=int, nargs="+", default=[10_000, 1_000_000], help="marks: rows in the partition")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    return args


def main():
    args = parse_arguments()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in args.names:
        WORKLOADS[name](args)


if __name__ == "__main__":
    main()
