"""Checks an installation. Each check imports what it needs, as importing may be what is broken."""

import contextlib
import dataclasses
import functools
import importlib
import json
import logging
import platform
import shutil
import subprocess
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal

from reformer_jax.errors import UserError
from reformer_jax.runtime.provenance import code_version, installed_version

_REINSTALL = "Install into a new virtual environment. If it fails there too, report it with this text."
_IMPORTS = {
    "jax": "Run `pip install --upgrade jax jaxlib`, with the same version for an accelerator's plugin.",
    "flax.nnx": "This Flax does not fit this JAX. Run `pip install --upgrade flax jax=={jax}`.",
    "optax": "Run `pip install --upgrade optax jax=={jax}`.",
    "orbax.checkpoint": "Run `pip install --upgrade orbax-checkpoint jax=={jax}`.",
    "grain": "Grain needs Linux, or a Mac with Apple silicon. There, run `pip install --upgrade grain`.",
    "array_record.python.array_record_module": "Run `pip install --upgrade array-record`.",
    "tensorflow_datasets.core": "TFDS does not fit this protobuf. Run `pip install 'tensorflow-metadata<1.18'`.",
}
_COMPANIONS = (
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "libtpu",
    "tensorstore",
    "gcsfs",
    "tensorflow",
)
_TINY = {"model.width": 16, "model.heads": 2, "model.encoder_layers": 1, "model.decoder_layers": 1}
_TINY |= {"data.buckets": 1, "scst.samples": 2}


@dataclasses.dataclass(frozen=True)
class Finding:
    """A "note" limits what can be done, and breaks nothing."""

    name: str
    verdict: Literal["ok", "note", "FAILED", "skipped"]
    facts: str
    remedy: str = ""

    def __str__(self) -> str:
        lines = textwrap.wrap(self.facts, 90, break_on_hyphens=False, break_long_words=False)
        lines += [f"Remedy: {self.remedy}"] * bool(self.remedy)
        return f"{self.verdict:8}{self.name:11}" + f"\n{'':19}".join(lines)


class _Problem(Exception):
    """What a check found, and its remedy."""


class _Note(_Problem):
    pass


def examine() -> Iterator[Finding]:
    """Uses no network, and leaves nothing behind but compiled programs in the cache."""
    yield _run("code", _code)
    yield _run("packages", _packages)
    with tempfile.TemporaryDirectory(prefix="reformer-jax-") as scratch, _quiet():
        folder, obstacle = Path(scratch), None
        # A check, and whether those after it need it.
        checks: dict[str, tuple[Callable[[], str], bool]] = {
            "imports": (_imports, True),
            "devices": (_devices, False),
            "Java": (_java, False),
            "cache": (_cache, True),
            "detectors": (_detectors, False),
            "pack": (functools.partial(_pack, folder), True),
            "relations": (functools.partial(_train, folder, "relations"), True),
            "captions": (functools.partial(_train, folder, "captions"), True),
            "scst": (functools.partial(_train, folder, "scst"), True),
            "describe": (functools.partial(_describe, folder), False),
        }
        for name, (check, is_needed) in checks.items():
            finding = Finding(name, "skipped", f"needs {obstacle}") if obstacle else _run(name, check)
            if finding.verdict == "FAILED" and is_needed:
                obstacle = name
            yield finding


def _run(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except _Problem as problem:
        return Finding(name, "note" if isinstance(problem, _Note) else "FAILED", *problem.args)
    except UserError as error:  # It has its remedy.
        return Finding(name, "FAILED", str(error))
    except Exception as error:
        memory = "Free the device's memory, or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
        return Finding(
            name, "FAILED", _account(error), memory if "RESOURCE_EXHAUSTED" in str(error) else _REINSTALL
        )


def _account(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:500]} ({place.filename}:{place.lineno})"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("reformer_jax")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _code() -> str:
    code = code_version()
    return (
        f"reformer-jax {code['release']}, revision {code['revision'] or 'unknown'}, source {code['source']}, "
        f"Python {code['python']}, {platform.platform()}"
    )


def _packages() -> str:
    from packaging.requirements import Requirement

    try:
        wanted = [
            each for each in map(Requirement, metadata.requires("reformer-jax") or ()) if not each.marker
        ]
    except metadata.PackageNotFoundError:
        raise _Note(
            "reformer-jax is not installed, so its needs are unknown", "Run `pip install .`."
        ) from None
    found = {name: installed_version(name) for name in (*(each.name for each in wanted), *_COMPANIONS)}
    facts = " ".join(f"{name}=={version}" for name, version in sorted(found.items()) if version)
    if unfit := [
        f"'{each}'"
        for each in wanted
        if not (version := found[each.name]) or not each.specifier.contains(version, prereleases=True)
    ]:
        raise _Problem(facts, f"Run `pip install {' '.join(unfit)}`.")
    return facts


def _imports() -> str:
    for module, remedy in _IMPORTS.items():
        try:
            importlib.import_module(module)
        except Exception as error:
            raise _Problem(
                f"{module}: {_account(error)}", remedy.format(jax=installed_version("jax"))
            ) from None
    return ", ".join(module.partition(".")[0] for module in _IMPORTS)


def _devices() -> str:
    import jax

    from reformer_jax.runtime.devices import matmul_dtype

    try:
        devices = jax.devices()
    except RuntimeError as error:
        raise _Problem(
            _account(error),
            "Stop any other process on the accelerator, install the [cuda] or [tpu] extra, or set JAX_PLATFORMS=cpu.",
        ) from None
    facts = f"{len(devices)} x {devices[0].device_kind}, {matmul_dtype('auto').name} matmuls"
    if devices[0].platform == "cpu" and shutil.which("nvidia-smi"):
        gpus = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
        if gpus.startswith("GPU"):
            raise _Note(
                f"{facts}. JAX does not use {gpus.partition(' (UUID')[0]}",
                "Install the [cuda] extra, and unset JAX_PLATFORMS and CUDA_VISIBLE_DEVICES.",
            )
    return facts


def _java() -> str:
    from reformer_jax.metrics.java import missing

    facts = "none"
    if shutil.which("java"):
        java = subprocess.run(["java", "-version"], capture_output=True, text=True, timeout=60)
        facts = (java.stderr or java.stdout).partition("\n")[0]
        if java.returncode:
            raise _Note(facts, "Only METEOR and SPICE need Java. Install one whose `java -version` works.")
    if lacks := [
        f"{name} needs {' and '.join(needs)}." for name in ("METEOR", "SPICE") if (needs := missing(name))
    ]:
        raise _Note(facts, " ".join(lacks))
    return facts


def _cache() -> str:
    from reformer_jax.runtime import caches, locks

    folder = caches.cache_folder()
    try:
        with locks.in_turn(folder / "doctor.lease"):
            used = sum(path.stat().st_size for path in folder.glob("*/**/*") if path.is_file())
    except OSError as error:
        raise _Problem(
            f"{folder}: {error.strerror}", "Set REFORMER_JAX_CACHE to a folder of yours."
        ) from None
    free = shutil.disk_usage(folder).free
    facts = f"{folder} holds {used / 1e6:,.0f} MB, with {free / 1e9:,.1f} GB free"
    if free < 1e9:
        raise _Note(facts, "Make room, or set REFORMER_JAX_CACHE to a folder on another disk.")
    return facts


def _detectors() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    from reformer_jax.detector.networks import checkpoint
    from reformer_jax.detector.networks import weights as hub

    states = []
    for model in checkpoint.HUB_MODELS.values():
        path = hub.Checkpoint(model).local(model.files[-1])
        if path and not path.is_file():
            raise _Problem(f"{path} is missing", f"{model.remedy}, or unset that.")
        states.append(f"{model.name} ({'here' if path else f'{model.megabytes} MB on first use'})")
    return f"{', '.join(states)}; downloads go to {HF_HUB_CACHE}"


def _pack(folder: Path) -> str:
    from reformer_jax import pack, write_scenes
    from reformer_jax.data.demo import generate

    write_scenes(folder / "scenes.jsonl", generate(0, {"train": 8}))
    pack(folder / "data", folder / "scenes.jsonl")
    return "8 generated scenes"


def _train(folder: Path, last: str) -> str:
    """Resumes the run, with one more stage."""
    import jax

    from reformer_jax import load_config, train
    from reformer_jax.config import STAGES

    settings = _TINY | dict.fromkeys(("data.graphs", "data.captions"), str(folder / "data"))
    for stage in STAGES:
        settings[f"{stage}.steps"] = int(STAGES.index(stage) <= STAGES.index(last))
        settings[f"{stage}.batch_size"] = 2 * jax.device_count()
    started = time.perf_counter()
    train(load_config("joint", settings), folder / "run")
    loss = json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
    return f"one step and a checkpoint in {time.perf_counter() - started:.0f} s, loss {loss:.3f}"


def _describe(folder: Path) -> str:
    from reformer_jax import load, read_scenes

    scene = load(folder / "run").describe(next(iter(read_scenes(folder / "scenes.jsonl"))))
    return f"beam search, and {len(scene.relations or ())} relations"
