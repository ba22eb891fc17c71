import os

import pytest

from tools import editor as real_editor
from tools import models
from tools.server import Server


@pytest.fixture(scope="package")
def window(tmp_path_factory):
    """Without a compiler, so that an engine is missing, and in a folder whose name needs escaping."""
    if real_editor.CHROMIUM is None:
        report = pytest.fail if "SLIPSTREAM_REQUIRED_ENGINES" in os.environ else pytest.skip
        report("Chromium is not on PATH.")
    variables = {"CXX": "<b>none</b>", "SLIPSTREAM_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    server = Server([models.FOLDER], environment=variables, pack_name="Slip stream é")
    with server, real_editor.opened(server) as opened:
        yield opened


@pytest.fixture
def editor(window):
    window.errors.clear()
    yield window
    # ComfyUI asks for files of its own that a bare install lacks.
    assert [error for error in window.errors if not ("404" in error and "lipstream" not in error)] == []
