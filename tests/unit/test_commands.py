"""The cache commands, and how the warm-up reads workflows. `host/test_serving.py` runs a warm-up."""

import json
import os
import zipfile

import pytest

from comfyui_slipstream.modules import commands
from comfyui_slipstream.modules.commands import workflows
from comfyui_slipstream.modules.store import Store
from tools import paths

KEYS = ["a" * 32, "b" * 32, "c" * 32]
SAMPLE = paths.PACK / "workflows/api/sd15.json"


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path / "cache", 1 << 20)
    for age, key in enumerate(KEYS):
        made.write(key, {"data.json": os.urandom(400_000 // 4)})
        os.utime(made.folder / f"{key}.slip", (age + 1, age + 1))
    (made.folder / "holiday.slip").write_text("not ours")
    return made


@pytest.fixture
def run(store, capsys):
    def command(*arguments, cache=store.folder, fails=False):
        assert commands.main([*map(str, arguments), "--cache", str(cache)]) == fails
        return capsys.readouterr()[fails]

    return command


def keys(folder):
    return sorted(entry.key for entry in Store(folder, 0).entries())


def test_list_verify_prune_and_clear(store, run):
    assert [line.split()[0] for line in run("list").splitlines()] == [*KEYS, "3"]
    assert "3 entries" in run("verify")
    (store.folder / f"{KEYS[2]}.slip").write_bytes(b"slipstream 1\n")
    assert "1 of 3 entries are damaged" in run("verify", fails=True)
    run("verify", "--remove")
    run("prune", "--max-mb", "0.15")
    assert keys(store.folder) == [KEYS[1]]
    run("prune", "--days", "30")
    assert keys(store.folder) == []
    store.write(KEYS[0], {})
    run("clear")
    assert [path.name for path in store.folder.iterdir()] == ["holiday.slip"]


def test_a_bundle_carries_every_entry_and_overwrites_no_file(store, run, tmp_path):
    run("export", tmp_path / "bundle.zip")
    assert "exists" in run("export", tmp_path / "bundle.zip", fails=True)
    run("import", tmp_path / "bundle.zip", cache=tmp_path / "new")
    assert [Store(tmp_path / "new", 0).read(key) for key in KEYS] == [store.read(key) for key in KEYS]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (f"../{KEYS[1]}.slip", b"", "not a cache entry"),
        (f"/{KEYS[1]}.slip", b"", "not a cache entry"),
        (f"..\\{KEYS[1]}.slip", b"", "not a cache entry"),
        (f"{KEYS[1]}.slip", b"slipstream 1\nwrong", "damaged"),
        (f"{KEYS[1]}.slip", bytes(3 << 20), "unpacks to 3.1 MB, and the cache has room for 2.0 MB"),
    ],
    ids=["parent", "absolute", "backslash", "damaged", "large"],
)
def test_a_bad_bundle_writes_nothing(store, run, tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setenv("SLIPSTREAM_CACHE_MB", "2")
    with zipfile.ZipFile(tmp_path / "bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{KEYS[0]}.slip", store.content(KEYS[0]))
        archive.writestr(name, content)
    assert cause in run("import", tmp_path / "bad.zip", cache=tmp_path / "new", fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.zip", "cache"]


def test_other_bad_input_is_named(run, monkeypatch):
    assert "not a readable zip" in run("import", SAMPLE, fails=True)
    assert "No such file" in run("import", "absent.zip", fails=True)
    monkeypatch.setenv("SLIPSTREAM_CACHE_MB", "2GB")
    assert "SLIPSTREAM_CACHE_MB must be a number above 0, not '2GB'" in run("list", fails=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("is_request", [False, True])
def test_a_workflow_as_windows_saves_it(tmp_path, encoding, is_request):
    prompt = json.loads(SAMPLE.read_text().replace("boat", "bâteau"))
    text = json.dumps({"prompt": prompt, "client_id": "x"} if is_request else prompt, indent=1, ensure_ascii=False)
    (tmp_path / "saved.json").write_text(text, encoding, newline="\r\n")
    assert workflows.read_prompt(tmp_path / "saved.json") == prompt


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE.parents[1].joinpath("sd15.json").read_bytes(), "editor's format"),
        (b'{"1": {"class_type": "KSampler",}}', "line 1 column"),
        ('{"é": 1}'.encode("cp1252"), "not JSON in UTF-8"),
        (b"[]", "maps ids to nodes"),
        (b'{"1": {"inputs": {}}}', "entry '1' lacks class_type"),
        (b'{"1": {"class_type": "LoadImage", "inputs": {}}}', "no node with a width and a height"),
    ],
    ids=["editor", "comma", "encoding", "list", "class", "size"],
)
def test_an_unusable_workflow_is_explained(run, tmp_path, content, cause):
    (tmp_path / "saved.json").write_bytes(content)
    assert cause in run("warm", tmp_path / "saved.json", "--sizes", "64x64", fails=True)


def test_a_size_reaches_the_latent():
    prompt = workflows.varied(workflows.read_prompt(SAMPLE), "", workflows.parse_size("640X384x2"), steps=3)
    assert prompt["5"]["inputs"] == {"width": 640, "height": 384, "batch_size": 2}
    assert (prompt["2"]["inputs"]["first_run"], prompt["6"]["inputs"]["steps"]) == ("wait", 3)
