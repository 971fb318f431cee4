import os
import re
import signal

import pytest

from tests.launch.rig import AWKWARD, ROOT, python_fake, wait_for, write_command

SCRIPT = ROOT / "launch/slurm.sbatch"
DIRECTIVES = dict(re.findall(r"^#SBATCH (--[\w-]+)=?(.*)", SCRIPT.read_text(), re.MULTILINE))


class Job:
    """Slurm's part, for a job of two tasks."""

    def __init__(self, machine):
        self.machine, self.restarts = machine, 0
        self.state, self.tasks = machine.folder / "state", machine.folder / "tasks"
        for command in ("srun", "scontrol"):
            write_command(machine.bin / command, *python_fake("slurm"), command)
        machine.environment |= {"FAKE_SLURM": str(machine.folder), "SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"}

    def start(self, arguments=("--steps", 1), **environment):
        self.state.write_text("RUNNING")
        if self.restarts:
            environment["SLURM_RESTART_COUNT"] = str(self.restarts)
        self.restarts += 1
        return self.machine.launch(SCRIPT, *arguments, **environment)

    @property
    def requeued(self):
        return self.state.read_text() == "PENDING" and "--requeue" in DIRECTIVES

    def statuses(self, *arguments, **environment):
        statuses = [self.start(*arguments, **environment).process.wait(30)]
        while self.requeued and len(statuses) < 10:
            statuses.append(self.start(*arguments, **environment).process.wait(30))
        return statuses

    def signal_tasks(self, number):
        self.machine.wait_for_starts(2)
        for task in wait_for(lambda: self.tasks.exists() and self.tasks.read_text().split()):
            os.killpg(int(task), number)


@pytest.fixture
def job(machine):
    return Job(machine)


def test_the_job_requeues_until_it_finishes_with_its_arguments_intact(job, machine):
    machine.plan(75, [1, 134], 0)
    assert job.statuses(AWKWARD, SLURM_CPUS_PER_TASK="4") == [75, 134, 0]
    assert [start["arguments"] for start in machine.starts()] == [["train", *AWKWARD]] * 6
    assert not list(machine.home.iterdir())


def test_the_signal_before_the_time_limit_saves_and_requeues(job, machine):
    machine.plan("train")
    batch = job.start()
    job.signal_tasks(signal.Signals["SIG" + DIRECTIVES["--signal"].partition("@")[0]])
    batch.ends(75)
    assert machine.saves == 2
    assert job.requeued


@pytest.mark.parametrize("status", [2, 3])
def test_bad_input_and_divergence_end_the_job_whatever_the_peers_do(job, machine, status):
    machine.plan([134, status], 0)
    assert job.statuses() == [status]


def test_crashes_in_a_row_have_a_limit(job, machine):
    machine.plan(1, 1, 75, 1)
    assert job.statuses() == [1, 1, 75, 1, 1, 1]


def test_restarts_have_a_limit(job, machine):
    machine.plan(75)
    assert job.statuses(SPMD_ASR_MAX_RESTARTS="2") == [75] * 3


@pytest.mark.parametrize("shell_first", [True, False])
def test_scancel_saves_and_is_not_undone(job, machine, shell_first):
    machine.plan("train")
    batch = job.start()
    machine.wait_for_starts(2)
    batch.process.terminate() if shell_first else job.state.write_text("COMPLETING")
    job.signal_tasks(signal.SIGTERM)
    batch.ends(75)
    assert machine.saves == 2
    assert not job.requeued


def test_bad_input_is_refused(job, machine):
    assert "Submit it" in job.start(SLURM_JOB_ID="").ends(2)
    assert "nothing to run" in job.start(()).ends(2)
    assert "whole numbers" in job.start(SPMD_ASR_MAX_CRASHES="many").ends(2)
    (machine.bin / "spmd-asr").unlink()
    assert "Activate its environment" in job.start().ends(2)
