"""Runs TransferQueue and Headrace back to back on the same workloads, and prints the ratios.

python -m benchmarks.compare --peer PYTHON_WITH_TRANSFERQUEUE [--chart FILE.png] [WORKLOAD ...]
"""

import argparse
import json
import os
import subprocess
import sys

# Label, workload, figure, unit, and the least ratio that we aim for on one host and over TCP.
ROWS = [
    ("bulk put", "bulk", "put_gbps", "GB/s", 7, 1.5),
    ("bulk get", "bulk", "get_gbps", "GB/s", 10, 3),
    ("ragged put", "ragged", "put_gbps", "GB/s", 20, 8),
    ("ragged get", "ragged", "get_gbps", "GB/s", 8, 4),
    ("one-row put", "small", "put_ops", "/s", 12, 8),
    ("one-row get", "small", "get_ops", "/s", 6, 5),
    ("take, read, write back", "micro", "cycles_per_s", "/s", 8, 6),
    ("pick 8 of 100k, in order", "backlog", "get_meta_ms_100k", "ms", 150, None),
    ("pick 8 of 100k, by group", "backlog_grpo", "get_meta_ms_100k", "ms", 100, None),
    ("list 50k keys", "backlog_list", "kv_list_ms_50k", "ms", 3, None),
    ("put until a loader has it", "wake_loader", "loader_ms", "ms", 100, None),
    ("start-up", "startup", "tq_init_s", "s", 25, None),
    ("idle memory", "startup", "idle_pss_mib", "MiB", 15, None),
    ("first bulk put", "bulk", "first_put_gbps", "GB/s", None, None),
    ("first bulk get", "bulk", "first_get_gbps", "GB/s", None, None),
]
OVER_TCP = {row[1] for row in ROWS if row[5]}


def run(python, module, workload, *flags, **variables):
    command = [python, "-m", f"benchmarks.{module}", *flags, workload]
    output = subprocess.check_output(command, env={**os.environ, **variables})
    return json.loads(output.splitlines()[-1])[workload]


def measure(peer, workload):
    """TransferQueue needs Ray. Headrace does not, so by default it runs without."""
    results = {
        "peer": run(peer, "dropin", workload, "--ray"),
        "dropin": run(sys.executable, "dropin", workload),
        "native": run(sys.executable, "native", workload),
    }
    if workload in OVER_TCP:
        results["tcp"] = run(sys.executable, "dropin", workload, HEADRACE_TRANSPORT="tcp")
    return results


def ratio(results, system, figure, unit):
    ours, theirs = results[system][figure], results["peer"][figure]
    return ours / theirs if unit.endswith("/s") else theirs / ours


def cell(results, system, figure, unit, floor):
    if system not in results:
        return ""
    times = ratio(results, system, figure, unit)
    text = (
        f"{results[system][figure]:.4g} ({times:.0f}x)"
        if times >= 20
        else f"{results[system][figure]:.4g} ({times:.1f}x)"
    )
    return f"{text}, **short of {floor}x**" if floor and times < floor else text


def print_table(measured):
    print("| Workload | TransferQueue | Drop-in | Native | Drop-in, TCP only |\n|---|---|---|---|---|")
    for label, workload, figure, unit, floor, tcp_floor in ROWS:
        if results := measured.get(workload):
            floors = {"dropin": floor, "native": floor, "tcp": tcp_floor}
            cells = " | ".join(cell(results, system, figure, unit, least) for system, least in floors.items())
            print(f"| {label}, {unit} | {results['peer'][figure]:.4g} | {cells} |")


def draw(measured, path):
    import matplotlib.figure

    rows = [row for row in ROWS if row[1] in measured]
    figure = matplotlib.figure.Figure(figsize=(7.5, 0.42 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for offset, system, label in ((-0.2, "dropin", "one host"), (0.2, "tcp", "TCP only")):
        places = [(i + offset, row) for i, row in enumerate(rows) if system in measured[row[1]]]
        ratios = [ratio(measured[row[1]], system, row[2], row[3]) for _, row in places]
        bars = axes.barh([at for at, _ in places], [each - 1 for each in ratios], 0.4, left=1, label=label)
        axes.bar_label(bars, [f"{each:.3g}x" for each in ratios], padding=2, fontsize=8)
    axes.set(xscale="log", xlabel="the drop-in as a multiple of TransferQueue 0.1.11; more is better")
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.legend()
    figure.savefig(path, dpi=90)


def main():
    workloads = list(dict.fromkeys(row[1] for row in ROWS))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True, help="a Python interpreter that has TransferQueue")
    parser.add_argument("--chart", help="save a chart of the ratios here")
    parser.add_argument("workloads", nargs="*", help=f"some of: {', '.join(workloads)}")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(workloads):
        parser.error(f"no such workload: {', '.join(unknown)}")
    limits = run(sys.executable, "stress", "limits")
    measured = {workload: measure(args.peer, workload) for workload in args.workloads or workloads}
    print_table(measured)
    print(f"\nLimits: memcpy {limits['memcpy_gbps']:.3g} GB/s, loopback TCP {limits['tcp_gbps']:.3g} GB/s.")
    if "bulk" in measured:
        put, get = (measured["bulk"]["native"][f"{way}_gbps"] / limits["memcpy_gbps"] for way in ("put", "get"))
        print(f"The native bulk put and get run at {put:.2f} and {get:.2f} of memcpy.")
    if args.chart:
        draw(measured, args.chart)


if __name__ == "__main__":
    main()
