import re
import subprocess
import sys
from pathlib import Path

from tests.launch.rig import ROOT

SCRIPTS = sorted(path for path in (ROOT / "launch").rglob("*") if path.suffix in (".sh", ".sbatch"))


def test_shellcheck_finds_nothing():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    result = subprocess.run([shellcheck, *SCRIPTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_scripts_for_the_users_machine_avoid_what_macos_lacks():
    newer = re.compile(
        r"\b(mapfile|readarray|coproc|BASHPID|EPOCHSECONDS|flock|setsid|wait -n|(declare|local) -[Ang]|\[\[ -v)\b"
        r"|\$\{\w+(,,?|\^\^?|@\w|\[-\d\])\}|;;&|&>>|\|&"
    )
    portable = [path for path in SCRIPTS if path.name not in ("on_worker.sh", "slurm.sbatch")]
    assert {path.name: found[0] for path in portable if (found := newer.search(path.read_text()))} == {}
    assert newer.search((ROOT / "launch/tpu_pod/on_worker.sh").read_text())
