import os
import re

import pytest

from tools import editor as real_editor
from tools import models
from tools.server import Server


@pytest.fixture(scope="package")
def window(tmp_path_factory):
    """Without a compiler, so that an engine is missing."""
    if real_editor.CHROMIUM is None:
        report = pytest.fail if "SLIPSTREAM_REQUIRED_ENGINES" in os.environ else pytest.skip
        report("Chromium is not on PATH.")
    variables = {"CXX": "<b>none</b>", "SLIPSTREAM_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    server = Server([models.FOLDER], environment=variables)
    with server, real_editor.opened(server) as opened:
        yield opened


# What the front end logs with no pack at all: it lacks the templates package, user files and the internet.
HOSTS_OWN = re.compile(r"huggingface\.co|accessed before initialization|^(?!.*lipstream).*(status of|status code) 404")


@pytest.fixture
def editor(window):
    window.errors.clear()
    yield window
    assert [error for error in window.errors if not HOSTS_OWN.search(error)] == []
