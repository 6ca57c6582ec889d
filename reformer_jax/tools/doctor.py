"""Checks an installation. Each check imports what it needs, as importing may be what is broken."""

import contextlib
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
from typing import Literal, NamedTuple

import reformer_jax
from reformer_jax.config import STAGES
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
_COMPANIONS = ("jaxlib", "tensorstore", "gcsfs", "tensorflow")
_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu")
_NEEDED_BY_LATER_CHECKS = ("imports", "cache", "pack", "relations", "captions", "scst")
_TINY = {"model.width": 16, "model.heads": 2, "model.encoder_layers": 1, "model.decoder_layers": 1}
_TINY |= {"data.buckets": 1, "scst.samples": 2}


class Finding(NamedTuple):
    """What a check found. A "note" limits what can be done, and breaks nothing."""

    verdict: Literal["ok", "note", "FAILED", "skipped"]
    facts: str
    remedy: str = ""
    name: str = ""

    def __str__(self) -> str:
        lines = textwrap.wrap(self.facts, 90, break_on_hyphens=False, break_long_words=False)
        if self.remedy:
            lines.append(f"Remedy: {self.remedy}")
        return f"{self.verdict:8}{self.name:11}" + f"\n{'':19}".join(lines)


def examine() -> Iterator[Finding]:
    """Uses no network, and leaves nothing behind but compiled programs in the cache."""
    with tempfile.TemporaryDirectory(prefix="reformer-jax-") as scratch, contextlib.ExitStack() as stack:
        logger = logging.getLogger("reformer_jax")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        folder, obstacle = Path(scratch), None
        checks: dict[str, Callable[[], Finding]] = {
            "code": _code,
            "packages": _packages,
            "imports": _imports,
            "devices": _devices,
            "Java": _java,
            "cache": _cache,
            "detectors": _detectors,
            "pack": functools.partial(_pack, folder),
            **{stage: functools.partial(_train, folder, stage) for stage in STAGES},
            "describe": functools.partial(_describe, folder),
        }
        for name, check in checks.items():
            finding = Finding("skipped", f"needs {obstacle}") if obstacle else _run(check)
            if finding.verdict == "FAILED" and name in _NEEDED_BY_LATER_CHECKS:
                obstacle = name
            yield finding._replace(name=name)


def _run(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except UserError as error:  # It has its remedy.
        return Finding("FAILED", str(error))
    except Exception as error:
        memory = "Free the device's memory, or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
        return _crash(error, memory if "RESOURCE_EXHAUSTED" in str(error) else _REINSTALL)


def _crash(error: Exception, remedy: str, subject: str = "") -> Finding:
    place = traceback.extract_tb(error.__traceback__)[-1]
    account = f"{type(error).__name__}: {str(error)[:500]} ({place.filename}:{place.lineno})"
    return Finding("FAILED", subject + account, remedy)


def _code() -> Finding:
    ours = "reformer-jax {release}, revision {revision}, source {source}, Python {python}"
    known = {name: value or "unknown" for name, value in code_version().items()}
    return Finding("ok", f"{ours.format(**known)}, {platform.platform()}")


def _packages() -> Finding:
    from packaging.requirements import Requirement

    if not installed_version("reformer-jax"):
        return Finding("note", "not installed, so its needs are unknown", "Run `pip install .`.")
    wanted = [each for each in map(Requirement, metadata.requires("reformer-jax") or ()) if not each.marker]
    names = [*(each.name for each in wanted), *_COMPANIONS, *_PLUGINS]
    found = {name: installed_version(name) for name in names}
    facts = " ".join(f"{name}=={version}" for name, version in sorted(found.items()) if version)
    unfit = [
        f"'{each}'"
        for each in wanted
        if not (version := found[each.name]) or not each.specifier.contains(version, prereleases=True)
    ]
    if unfit:
        return Finding("FAILED", facts, f"Run `pip install {' '.join(unfit)}`.")
    return Finding("ok", facts)


def _imports() -> Finding:
    for module, remedy in _IMPORTS.items():
        try:
            importlib.import_module(module)
        except Exception as error:
            return _crash(error, remedy.format(jax=installed_version("jax")), f"{module}: ")
    return Finding("ok", ", ".join(module.partition(".")[0] for module in _IMPORTS))


def _devices() -> Finding:
    import jax

    from reformer_jax.runtime.devices import installed_gpus, matmul_dtype

    try:
        devices = jax.devices()
    except RuntimeError as error:
        remedy = "Stop other processes on the accelerator, install the [cuda] or [tpu] extra, or set JAX_PLATFORMS=cpu."
        return _crash(error, remedy)
    facts = f"{len(devices)} x {devices[0].device_kind}, {matmul_dtype('auto').name} matmuls"
    if devices[0].platform == "cpu" and (gpus := installed_gpus()):
        remedy = "Install the [cuda] extra, and unset JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        return Finding("note", f"{facts}. JAX does not use {gpus[0].partition(' (UUID')[0]}", remedy)
    return Finding("ok", facts)


def _java() -> Finding:
    from reformer_jax.metrics.java import missing

    facts = "none"
    if shutil.which("java"):
        java = subprocess.run(["java", "-version"], capture_output=True, text=True, timeout=60)
        facts = (java.stderr or java.stdout).partition("\n")[0]
        if java.returncode:
            remedy = "Only METEOR and SPICE need Java. Install one whose `java -version` works."
            return Finding("note", facts, remedy)
    lacks = [
        f"{name} needs {' and '.join(needs)}." for name in ("METEOR", "SPICE") if (needs := missing(name))
    ]
    return Finding("note" if lacks else "ok", facts, " ".join(lacks))


def _cache() -> Finding:
    from reformer_jax.runtime import caches, locks

    folder = caches.cache_folder()
    try:
        with locks.in_turn(folder / "doctor.lease"):
            used = sum(path.stat().st_size for path in folder.glob("*/**/*") if path.is_file())
    except OSError as error:
        return Finding("FAILED", f"{folder}: {error.strerror}", "Set REFORMER_JAX_CACHE to another folder.")
    free = shutil.disk_usage(folder).free
    facts = f"{folder} holds {used / 1e6:,.0f} MB, with {free / 1e9:,.1f} GB free"
    if free < 1e9:
        return Finding("note", facts, "Make room, or set REFORMER_JAX_CACHE to a folder on another disk.")
    return Finding("ok", facts)


def _detectors() -> Finding:
    from huggingface_hub.constants import HF_HUB_CACHE

    from reformer_jax.detector.networks.weights import HUB_MODELS, Checkpoint

    states = []
    for model in HUB_MODELS.values():
        path = Checkpoint(model).local(model.files[-1])
        if path and not path.is_file():
            return Finding("FAILED", f"{path} is missing", f"{model.remedy}, or unset that.")
        states.append(f"{model.name} ({'here' if path else f'{model.megabytes} MB on first use'})")
    return Finding("ok", f"{', '.join(states)}; downloads go to {HF_HUB_CACHE}")


def _pack(folder: Path) -> Finding:
    from reformer_jax.data.demo import generate

    reformer_jax.write_scenes(folder / "scenes.jsonl", generate(0, {"train": 8}))
    reformer_jax.pack(folder / "data", folder / "scenes.jsonl")
    return Finding("ok", "8 generated scenes")


def _train(folder: Path, last: str) -> Finding:
    """Resumes the run, with one more stage."""
    import jax

    settings = _TINY | dict.fromkeys(("data.graphs", "data.captions"), str(folder / "data"))
    for stage in STAGES:
        settings[f"{stage}.steps"] = int(STAGES.index(stage) <= STAGES.index(last))
        settings[f"{stage}.batch_size"] = 2 * jax.device_count()
    started = time.perf_counter()
    reformer_jax.train(reformer_jax.load_config("joint", settings), folder / "run")
    loss = json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
    seconds = time.perf_counter() - started
    return Finding("ok", f"one step and a checkpoint in {seconds:.0f} s, loss {loss:.3f}")


def _describe(folder: Path) -> Finding:
    first, *_ = reformer_jax.read_scenes(folder / "scenes.jsonl")
    scene = reformer_jax.load(folder / "run").describe(first)
    return Finding("ok", f"beam search, and {len(scene.relations or ())} relations")
