"""The child process's entry point. It answers one JSON request per line, and ends when its parent does."""

from __future__ import annotations

import importlib
import json
import os
import queue
import sys
import threading
import types
from pathlib import Path

import psutil


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    if "--urgent" not in sys.argv:
        psutil.Process().nice(psutil.IDLE_PRIORITY_CLASS if sys.platform == "win32" else 19)
    requests: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()

    # The pack's folder may have any name, so its modules get a package of their own here.
    folder = Path(__file__).resolve().parent
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != folder]
    package = sys.modules["slipstream_worker"] = types.ModuleType("slipstream_worker")
    package.__path__ = [str(folder.parent)]
    tasks = importlib.import_module("slipstream_worker.runtime.tasks")
    while True:
        print(json.dumps(tasks.answer(json.loads(requests.get()))), file=answers, flush=True)


def _listen(requests: queue.Queue[str]) -> None:
    """The pipe closes however the parent ends, even by a kill."""
    for line in sys.stdin:
        requests.put(line)
    try:
        for compiler in psutil.Process().children(recursive=True):
            compiler.kill()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
