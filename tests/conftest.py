import logging
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import filelock
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tiny networks run in no time, so compiling is the whole cost of a test. These flags cut it to a fifth.
_QUICK_COMPILE = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    _QUICK_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILE)
# Workers and subprocesses inherit these. One cache for all of them means that each program compiles once.
_OWNS_CACHE = "REFORMER_JAX_CACHE" not in os.environ
if _OWNS_CACHE:
    os.environ["REFORMER_JAX_CACHE"] = tempfile.mkdtemp(prefix="reformer-jax-tests-")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure():
    from reformer_jax.runtime.caches import enable_compilation_cache

    enable_compilation_cache()


def pytest_unconfigure():
    if _OWNS_CACHE:
        shutil.rmtree(os.environ["REFORMER_JAX_CACHE"], ignore_errors=True)


@pytest.fixture(autouse=True)
def quick_refusals(monkeypatch):
    """Every holder of a lock is on this machine, so none has to expire."""
    monkeypatch.setattr("reformer_jax.runtime.locks._PATIENCE_SECONDS", 0.3)


@pytest.fixture
def said(caplog, monkeypatch):
    """The library's log, even after a command in this process has turned it to stderr."""
    logger = logging.getLogger("reformer_jax")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


@pytest.fixture(scope="session", autouse=True)
def emulator():
    """Keeps Google's clients on loopback. This is never undone: Orbax's threads outlive a restore that fails."""
    from etils.epath import backend

    from tests.bucket import Emulator, refuse_file_system

    with Emulator() as running:
        os.environ.update(running.environment(), EPATH_USE_TF="0")
        backend.fsspec_backend._get_filesystem = refuse_file_system
        yield running


@pytest.fixture
def bucket(emulator, monkeypatch):
    """gs://bucket, empty, for this process and its children."""
    from etils.epath import backend

    for name, value in emulator.proxies().items():
        monkeypatch.setenv(name, value)
    import gcsfs

    client = gcsfs.GCSFileSystem(token="anon", endpoint_url=emulator.url, skip_instance_cache=True)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", {"gcs": client}.__getitem__)
    emulator.reset()
    yield emulator
    assert not emulator.strays, "a client asked for a metadata host or another server"


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that some tests compare against."""
    folder = os.environ.get("REFORMER_JAX_TEST_DATA", "")
    if not os.path.isdir(folder):
        pytest.skip("needs the public data sets: set REFORMER_JAX_TEST_DATA")
    return Path(folder)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, make)` is a folder that `make(folder)` fills once for all workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder(name, make):
        with filelock.FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                make(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return folder


@pytest.fixture(scope="session")
def tiny_data(made_once):
    """Packed graph and caption folders of generated scenes. Each split has images with little in them."""
    from reformer_jax.data.demo import generate
    from reformer_jax.data.writing import write_dataset

    def scenes(seed):
        for number, scene in enumerate(generate(seed, {"train": 27, "val": 11, "test": 11})):
            if number % 9 < 3:
                count = number % 9
                few = {name: getattr(scene, name)[:count] for name in ("boxes", "labels", "features")}
                scene = scene.replace(**few, relations=())
            yield scene

    def make(folder):
        write_dataset(folder / "graphs", (scene.replace(captions=()) for scene in scenes(0)))
        write_dataset(folder / "captions", (scene.replace(relations=None) for scene in scenes(1)))

    folder = made_once("tiny-data", make)
    return folder / "graphs", folder / "captions"


@pytest.fixture(scope="session")
def tiny_run(made_once, tiny_data):
    """The work folder of a finished run of all three stages. Copy it before changing it."""
    import reformer_jax
    from tests import tiny

    return made_once("tiny-run", lambda folder: reformer_jax.train(tiny.config(tiny_data), folder))


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """A command points the package's log at its test's standard error, which closes with that test."""
    logger = logging.getLogger("reformer_jax")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=offline)
