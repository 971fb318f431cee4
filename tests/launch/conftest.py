import json
import shutil
import socket
import sys

import pytest

from tests.launch.fakes.gcloud import Cloud
from tests.launch.rig import FAKES, Machine


@pytest.fixture
def machine(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the fake workers need Linux, as real ones do")
    machine = Machine(tmp_path.resolve())
    yield machine
    machine.close()


@pytest.fixture
def cloud(machine):
    cloud = Cloud(machine.folder / "cloud")
    image = cloud.root / "image"
    for folder in (image, cloud.root / "faults"):
        folder.mkdir(parents=True)
    shutil.copy(FAKES / "uv.sh", image / "python3")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        "PATH": f"{image}:{machine.environment['PATH']}",
        "STAND_IN": str(machine.records),
        "PORT": str(port),
    }
    (cloud.root / "worker_environment.json").write_text(json.dumps(environment))
    machine.environment["FAKE_CLOUD"] = str(cloud.root)
    yield cloud
    for launched in machine.launched:
        launched.kill()
    cloud.power_off()
