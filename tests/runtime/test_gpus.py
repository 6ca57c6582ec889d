"""What a machine with several GPUs needs, as far as CPU devices and a stand-in for nvidia-smi can show it."""

import os
import re
import subprocess
import sys

import jax
import portpicker
import pytest
from jax._src import compiler

from reformer_jax.cli import main
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.runtime import caches, devices
from reformer_jax.runtime.sharding import Placement
from reformer_jax.tools.programs import programs
from tests import tiny


def machine(folder, gpus):
    """The PATH of a machine with that many."""
    folder.mkdir()
    lines = "".join(f"echo 'GPU {n}: Tesla T4 (UUID: GPU-{folder.name}{n})'\n" for n in range(gpus))
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (folder / "nvidia-smi").chmod(0o755)
    return str(folder)


@pytest.fixture
def taken(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def take(*place):
        jax.config.update("jax_cuda_visible_devices", "all")
        devices.take_gpus(*place)
        return jax.config.values["jax_cuda_visible_devices"]

    yield take
    jax.config.update("jax_cuda_visible_devices", "all")


def test_each_process_takes_gpus_of_its_own(taken, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert taken(3) == "all"
    monkeypatch.setenv("PATH", machine(tmp_path / "a", 4))
    assert [taken(shard) for shard in range(6)] == ["0", "1", "2", "3", "0", "1"]
    assert [taken(0, 1), taken(0, 2), taken(1, 2), taken(2, 3)] == ["all", "0,1", "2,3", "2"]
    devices.take_gpus(0)
    assert jax.config.values["jax_cuda_visible_devices"] == "2"  # An earlier choice stands.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")  # CUDA numbers these 0 and 1.
    assert [taken(2), taken(3)] == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert taken(3) == "all"


JOIN = """
import sys, jax
from reformer_jax.runtime import hosts
with hosts.joined(sys.argv[1], 3, int(sys.argv[2]), False):
    print(jax.config.values["jax_cuda_visible_devices"])
"""


def test_processes_part_the_gpus_of_the_machine_that_they_share(taken, tmp_path):
    shared, own = machine(tmp_path / "a", 4), machine(tmp_path / "b", 4)
    command = [sys.executable, "-c", JOIN, f"127.0.0.1:{portpicker.pick_unused_port()}"]
    started = [
        subprocess.Popen([*command, str(number)], env=os.environ | {"PATH": path}, stdout=subprocess.PIPE)
        for number, path in enumerate([shared, own, shared])
    ]
    assert [process.communicate(timeout=600)[0] for process in started] == [b"0,1\n", b"all\n", b"2,3\n"]


@pytest.mark.parametrize(
    ("command", "setting"), [("predict absent", "false"), ("train --config=absent", None)]
)
def test_only_training_reserves_a_gpus_memory(command, setting, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")  # So that it is put back.
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    assert main(command.split()) == 2
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == setting


def test_xla_is_given_no_folder_that_it_must_write(monkeypatch):
    def autotuning_folder():
        caches.enable_compilation_cache()
        options = compiler.get_compile_options(1, 1).executable_build_options
        return options.debug_options.xla_gpu_per_fusion_autotune_cache_dir

    with monkeypatch.context() as asking:
        asking.setenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "xla_gpu_per_fusion_autotune_cache_dir")
        assert autotuning_folder()
    assert not autotuning_folder()


def test_no_float32_matmul_may_be_rounded_to_tf32(monkeypatch):
    monkeypatch.setattr(Placement, "platform", "gpu")
    config = to_schema(load_config("joint", tiny.settings("", "", precision="float32")))
    for program in programs(config, Placement.of()):
        text = program.traced.lower(lowering_platforms=("cuda",)).as_text()
        matmuls = re.findall(
            r"stablehlo.dot_general.*-> tensor<\d.*", text
        )  # The gradient's norm is a scalar.
        assert matmuls and all("HIGHEST" in matmul for matmul in matmuls), program.name


TABLE = """
import sys, jax
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.feature_table import FeatureTable
from reformer_jax.runtime.sharding import Placement
with jax.transfer_guard_device_to_device("disallow_explicit"):
    print(len(FeatureTable(Dataset(sys.argv[1]).split("train")).put(Placement.of()).devices()))
"""


def test_no_shard_of_the_feature_table_passes_through_another_device(tiny_data):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    assert subprocess.check_output([sys.executable, "-c", TABLE, tiny_data[0]], env=environment) == b"2\n"
