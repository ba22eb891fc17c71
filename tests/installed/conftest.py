import subprocess

import pytest

from tools.server import copy_pack


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "ComfyUI-Slipstream"
    copy_pack(folder, extra=["README.md", ".gitignore"])
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder
