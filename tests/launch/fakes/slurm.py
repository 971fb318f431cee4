"""srun and scontrol for one job, with the flags of Slurm 22.05. $FAKE_SLURM holds the job's state."""

import os
import signal
import subprocess
import sys
from pathlib import Path

JOB = Path(os.environ["FAKE_SLURM"])


def srun(arguments):
    flags = {}
    while arguments[0].startswith("-"):
        flag, _, flags[flag] = arguments.pop(0).partition("=")
        assert flag in ("--kill-on-bad-exit", "--wait", "--label", "--cpus-per-task"), flag
    tasks = [
        subprocess.Popen(arguments, env=os.environ | {"SLURM_PROCID": str(index)}, start_new_session=True)
        for index in range(int(os.environ["SLURM_NTASKS"]))
    ]

    def kill_tasks(*_):
        for task in tasks:
            if task.poll() is None:
                os.killpg(task.pid, signal.SIGKILL)

    signal.signal(signal.SIGTERM, kill_tasks)
    (JOB / "tasks").write_text(" ".join(str(task.pid) for task in tasks))
    # As on a site that sets KillOnBadExit.
    if tasks[0].wait() and flags.get("--kill-on-bad-exit") != "0":
        kill_tasks()
    return max(128 - task.wait() if task.wait() < 0 else task.wait() for task in tasks)


def scontrol(arguments):
    *action, job = arguments
    assert job == os.environ["SLURM_JOB_ID"]
    if action == ["show", "job"]:
        print(f"JobId={job} JobName=spmd-asr\n   JobState={(JOB / 'state').read_text()} Reason=None")
    else:
        assert action == ["requeue"]
        (JOB / "state").write_text("PENDING")


if __name__ == "__main__":
    sys.exit({"srun": srun, "scontrol": scontrol}[sys.argv[1]](sys.argv[2:]))
