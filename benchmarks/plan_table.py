"""Plans large-v3 for several pods and policies, and prints the tables of docs/planning.md.

    python benchmarks/plan_table.py runs/plans

Each plan and its compiled program are kept in the folder, and a second run compiles only those that are missing.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

# The hardware file, the TPU, its slices and `Model.remat`.
CASES = [
    ("v5e", "v5e-256", 1, "full"),
    ("v5e", "v5e-256", 1, "attention"),
    ("v5e", "v5e-256", 1, "matmuls"),
    ("two_slices", "v5e-256", 2, "matmuls"),
    ("v5e", "v5e-16", 1, "matmuls"),
    ("v4", "v4-32", 1, "matmuls"),
]


def plan(folder: Path, hardware: str, tpu: str, slices: int, remat: str) -> dict[str, Any]:
    result = folder / f"{hardware}_{tpu}_{remat}.json"
    if not result.exists():
        command = [sys.executable, "-m", "spmd_asr", "plan", "--json", "--tpu", tpu, "--slices", str(slices)]
        command += ["--gin_file", "models/whisper_large_v3.gin", "--gin_file", f"hardware/{hardware}.gin"]
        command += ["--gin_param", f"Model.remat={remat!r}", "--hlo", str(result.with_suffix(".hlo"))]
        result.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return json.loads(result.read_text())


def case_cells(report: dict[str, Any]) -> dict[str, str]:
    return {"Pod": f"{report['slices']} x {report['tpu']}".removeprefix("1 x "), "Remat": f"`{report['remat']}`"}


def memory_cells(report: dict[str, Any]) -> dict[str, str]:
    def gib(key: str) -> str:
        return f"{report[key] / 2**30:.2f}" if report[key] else ""

    return {
        "data, fsdp, tensor": ", ".join(map(str, report["mesh"].values())),
        "Executed / model FLOPs": f"{report['executed_over_model_flops']:.3f}" if report["fits"] else "",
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

    gathers = [kind for kind in report["collectives"] or [] if kind["operation"] == "all-gather"]
    gathered, asynchronous = (sum(kind[key] for kind in gathers) for key in ("bytes", "asynchronous_bytes"))
    return {
        "Within a slice": listed(False),
        "Asynchronous share of gathered bytes": f"{asynchronous / gathered:.0%}" if gathered else "",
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
    reports = [plan(folder, *case) for case in CASES]
    for cells in (memory_cells, traffic_cells):
        print_table([case_cells(report) | cells(report) for report in reports])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
