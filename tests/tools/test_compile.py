import importlib.util
import json
import os
import re
import subprocess
import sys

import jax
import pytest

from reformer_jax import load_config
from reformer_jax.cli import main
from reformer_jax.config_files import to_schema
from reformer_jax.runtime.sharding import Placement
from reformer_jax.tools.compile import describe_devices
from reformer_jax.tools.programs import programs
from tests import tiny
from tests.tools.traffic import read_traffic

HOST_WORK = re.compile(r"callback|stablehlo\.(send|recv|infeed|outfeed)|host_transfer")


def lowered(traced):
    return [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("tpu", "cuda")]


def test_no_step_calls_the_host_on_a_tpu_or_a_gpu():
    config = to_schema(load_config("joint", tiny.settings("", "", precision="bfloat16")))
    texts = {program.name: lowered(program.traced) for program in programs(config, Placement.of())}
    assert list(texts) == ["relations", "captions", "scst", "beam search"]
    for name, both in texts.items():
        for text in both:
            assert "bf16" in text and not HOST_WORK.search(text), name
    assert "9488" in texts["captions"][0]


def test_that_search_would_find_a_callback():
    traced = jax.jit(lambda x: jax.pure_callback(abs, x, x)).trace(jax.numpy.ones(2))
    assert HOST_WORK.search(traced.lower().as_text())


def test_traffic_counts_each_collective_once():
    traffic = read_traffic("""HloModule step

%carried.1 (p: bf16[2,8]) -> bf16[4,8] {
  ROOT %a = bf16[4,8]{1,0:T(8,128)(2,1)} all-gather(%p), frontend_attributes={chain_id="1"}
}

%short (p: f32[2]) -> f32[2] {
  ROOT %b = f32[2]{0} all-reduce(%p), to_apply=%add
}

%long (p: f32[5]) -> (f32[5], f32[]) {
  ROOT %c = (f32[5]{0}, /*index=1*/f32[]) all-reduce(%p, %q), to_apply=%add
}

%body (p: pred[3]) -> pred[3] {
  %d = (pred[3], pred[3], u32[]) collective-permute-start(%p)
  ROOT %e = pred[3]{0} collective-permute-done(%d)
}

ENTRY %main (p: f32[]) -> f32[] {
  %f = bf16[4,8] fusion(%p), kind=kCustom, calls=%carried.1
  %g = bf16[4,8] fusion(%f), kind=kCustom, calls=%carried.1
  %h = f32[] conditional(%i, %p, %p), branch_computations={%short, %long}
  %j = pred[3] while(%p), body=%body
  %k = (f32[], token[]) send(%p, %t), is_host_transfer=true
}
""")
    assert traffic == ({"all-reduce": 24, "all-gather": 64, "collective-permute": 3}, 3, 1)


@pytest.mark.parametrize("name", ["v5e", "v5e:2x2x2", "v4:2x2", "a100:2x2", "h100:8", "v5e:0x4"])
def test_unknown_topologies(name, capsys):
    assert main(["compile", f"--topology={name}"]) == 2
    assert "Write one like v5e:4x4" in capsys.readouterr().err


def test_the_compiler_is_told_to_ask_no_metadata_host(monkeypatch):
    def describe(*_, **__):
        raise LookupError(dict(os.environ))

    monkeypatch.setattr(os, "environ", {"TPU_SKIP_MDS_QUERY": "0"})
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", describe)
    with pytest.raises(LookupError) as stopped:
        describe_devices("v5e:4x4")
    wanted = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_ID": "0", "TPU_ACCELERATOR_TYPE": "v5litepod-16"}
    assert wanted.items() <= stopped.value.args[0].items()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the [cuda] extra")
def test_every_program_compiles_for_gpus_that_are_not_here(tiny_data, tmp_path):
    command = [sys.executable, "-m", "reformer_jax", "compile", "--topology=h100:2x2", "--json"]
    costs = json.loads(subprocess.check_output([*command, f"--hlo={tmp_path}", *tiny.flags(tiny_data)]))
    assert list(costs["programs"]) == ["relations", "captions", "scst", "beam search"]
    assert all(0 < cost["memory_share"] < 0.01 for cost in costs["programs"].values())
    hlo = (tmp_path / "scst.hlo").read_text()
    assert "all-reduce" in hlo and "bf16" in hlo


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the [tpu] extra")
def test_the_tpu_compiler_gathers_weights_and_never_the_batch(tiny_data, tmp_path):
    if subprocess.run(["sh", "-c", "unshare -n true"], capture_output=True).returncode:
        pytest.skip("needs `unshare -n`, to run the compiler without a network")
    flags = tiny.flags(("", tiny_data[1]), **{"mesh.fsdp": 2, "scst.steps": 0})
    command = [sys.executable, "-m", "reformer_jax", "compile", "--topology=v5e:2x2", "--json", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    output = subprocess.check_output(["unshare", "-n", *command, f"--hlo={tmp_path}"], env=environment)
    costs = json.loads(output)["programs"]
    assert list(costs) == ["captions", "beam search"]
    for name, cost in costs.items():
        traffic = read_traffic((tmp_path / f"{name.replace(' ', '_')}.hlo").read_text())
        assert traffic.by_kind["all-gather"] > 0 and cost["memory_bytes"] > 0
        assert traffic.host_transfers == traffic.in_loops == 0
    assert not re.search(r" all-gather\(.*scatter-add", (tmp_path / "captions.hlo").read_text())
