"""Plans large-v3 under each shipped TPU file, and prints the tables of docs/planning.md.

    python benchmarks/plan_table.py runs/plans

Each plan and its compiled program are kept in the folder, and a second run compiles only those that are missing.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

# The hardware file, the rows of a chip, and the other arguments.
CASES = [
    ("v5p", 16, "--tpu v5p-32 --mesh tensor=4"),
    ("two_slices", 4, "--tpu v5e-256 --slices 2"),
    ("v5e", 16, "--tpu v5e-16"),
    ("v4", 4, "--tpu v4-32"),
    ("v6e", 16, "--tpu v6e-16"),
]


def plan(folder: Path, hardware: str, rows: int, arguments: str) -> dict[str, Any]:
    result = folder / f"{hardware}.json"
    if not result.exists():
        command = [sys.executable, "-m", "spmd_asr", "plan", "--json", *arguments.split()]
        command += ["--gin_file", "models/whisper_large_v3.gin", "--gin_file", f"hardware/{hardware}.gin"]
        command += ["--gin_param", f"Run.per_device_batch_size={rows}", "--hlo", str(result.with_suffix(".hlo"))]
        result.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return json.loads(result.read_text())


def memory_cells(report: dict[str, Any]) -> dict[str, str]:
    def gib(key: str) -> str:
        return f"{report[key] / 2**30:.2f}" if report[key] else ""

    return {
        "Pod": f"{report['slices']} x {report['tpu']}".removeprefix("1 x "),
        "data, fsdp, tensor": ", ".join(map(str, report["mesh"].values())),
        "Rows a chip": str(report["per_device_batch_size"]),
        "State": gib("state_bytes_per_chip"),
        "In all": gib("hbm_bytes_per_chip") + ("" if report["fits"] else " (does not fit)"),
        "Upper bound": gib("hbm_upper_bound_bytes"),
        "Limit": gib("hbm_limit_bytes"),
        f"Seconds a step if MFU is {report['mfu']:.0%}": f"{report['seconds_per_step']:.2f}",
    }


def traffic_cells(report: dict[str, Any]) -> dict[str, str]:
    def listed(across: bool) -> str:
        kinds = [kind for kind in report["collectives"] or [] if kind["across_slices"] == across]
        return ", ".join(f"{kind['operation']} {kind['bytes'] / 2**30:.2f}" for kind in kinds)

    return {
        "Within a slice": listed(False),
        "Across slices": listed(True) or "none",
        "Involuntary rematerialisations": str(report["involuntary_rematerializations"]),
    }


def print_table(rows: list[dict[str, str]]) -> None:
    print(f"| {' | '.join(rows[0])} |\n|{'---|' * len(rows[0])}")
    for row in rows:
        print(f"| {' | '.join(row.values())} |")
    print()


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    reports = {case[0]: plan(folder, *case) for case in CASES}
    for cells in (memory_cells, traffic_cells):
        print_table([{"File": f"`{name}.gin`"} | cells(report) for name, report in sorted(reports.items())])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
