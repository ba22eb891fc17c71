"""Each sample's API twin runs, and so do prompts written for onediff."""

import pytest

from tools import models, paths
from tools.prompts import node
from tools.scenes import Speed, controlled, load, sample
from tools.server import PromptError, Server, relative_error
from tools.small import SAMPLES, shrunk

DEEP_CACHE = {"cache_interval": 2, "cache_layer_id": 0, "cache_block_id": 1, "start_step": 0, "end_step": 1000}


@pytest.mark.parametrize("name", SAMPLES)
def test_an_api_twin_runs(server, name):
    prompt = shrunk(name)
    for entry in prompt.values():
        entry["inputs"] |= {"engine": "aten"} if "engine" in entry["inputs"] else {}
    server.gained()
    result = server.run(prompt)
    gain = server.gained()
    assert result.files and all(path.stat().st_size > 500 for path in result.files)
    assert gain.compiled_calls > 0 and not gain.fallbacks


def test_each_node_has_a_help_page(server):
    ours = [name for name in server.request("/object_info") if name.startswith("Slipstream")]
    assert sorted(ours) == sorted(path.stem for path in (paths.PACK / "web/docs").glob("*.md")) and len(ours) == 6


@pytest.fixture(scope="module")
def without_compilers():
    """Converted nodes are on `auto`, whose compiles would run on behind the other tests."""
    with Server([models.FOLDER], environment={"CXX": "none"}) as running:
        yield running


def test_onediffs_nodes_run_as_ours(without_compilers, judge_for):
    judge, name = judge_for(without_compilers), models.checkpoint("sd15-small")
    control_net = node("ControlNetLoader", control_net_name=models.control_net(name))
    latent = node("SeededLatent", seed=0, shape="1")
    compiler = node("OneDiffModelBooster", torchcompile_booster=node("OneDiffTorchCompileBooster", fullgraph=False))
    patched = node("BatchSizePatcher", model=node("ModelGraphLoader", model=load(), graph="x"), latent_image=latent)
    stock = judge.stock(lambda speed: sample(load(), controlled(control_net), size=(64, 64)))
    for model, control in (
        (node("ModelSpeedup", model=patched, inplace=True, custom_booster=compiler), control_net),
        (node("SVDSpeedup", model=load(), inplace=False, cache_name="svd"), control_net),
        (node("OneDiffCheckpointLoaderSimple", ckpt_name=name, vae_speedup="enable"), control_net),
        (load(), node("ControlnetSpeedup", control_net=control_net)),
        (load(), node("OneDiffControlNetLoader", **control_net.inputs)),
    ):
        prompt = judge.prompt(lambda speed: sample(model, controlled(control), size=(64, 64)), Speed())  # noqa: B023
        prompt["saver"] = {"class_type": "ModelGraphSaver", "inputs": {"filename_prefix": "unet"}}
        judge.server.gained()
        assert relative_error(judge.server.run(prompt).tensors(), stock) < 1e-4
        assert judge.server.gained().compiled_calls > 0


def test_onediffs_boosters_become_toggles(without_compilers, judge_for):
    judge, name = judge_for(without_compilers), models.checkpoint("sd15-small")
    booster = node(
        "OneDiffModelBooster",
        deepcache_booster=node("OneFlowDeepcacheBooster", **DEEP_CACHE),
        quantization_booster=node("OneDiffOnlineQuantizationBooster", quantized_conv_percentage=100),
    )
    for model, precision in (
        (node("ModelSpeedup", model=load(), custom_booster=booster), "8bit"),
        (node("ModuleDeepCacheSpeedup", model=load(), static_mode="enable", **DEEP_CACHE), "exact"),
        (node("OneDiffDeepCacheCheckpointLoaderSimple", ckpt_name=name, **DEEP_CACHE), "exact"),
    ):
        judge.run(lambda speed: sample(model, size=(64, 64), steps=4), Speed())  # noqa: B023
        run = judge.server.request("/slipstream/activity")["runs"][-1]
        assert (run["skipped_steps"], run["toggles"]["cache_interval"], run["toggles"]["precision"]) == (
            2,
            2,
            precision,
        )


def test_a_malformed_onediff_node_is_refused_by_name(server):
    with pytest.raises(PromptError, match=r"Required input is missing.*model"):
        server.run(
            {
                "1": {"class_type": "ModelSpeedup", "inputs": {}},
                "2": {"class_type": "ModelSave", "inputs": {"model": ["1", 0], "filename_prefix": "x"}},
            }
        )
