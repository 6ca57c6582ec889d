"""METEOR and SPICE, which pycocoevalcap runs in Java. Nothing here downloads, or writes to the install."""

import contextlib
import logging
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from pycocoevalcap.meteor import meteor
from pycocoevalcap.spice import get_stanford_models, spice

from reformer_jax.runtime.streams import native_output_to_stderr

_logger = logging.getLogger(__name__)

_Captions = dict[int, list[str]]
_Values = dict[str, tuple[float, list[float]]]

_GET_JAVA = "Java (`apt install default-jre-headless`, or `conda install -c conda-forge openjdk=8`)"
_METEOR_FOLDER = Path(meteor.__file__).parent
# SPICE's name for each kind of proposition, and the papers'.
_SPICE_PARTS = {
    "All": "SPICE",
    "Object": "SPICE-Object",
    "Relation": "SPICE-Relation",
    "Attribute": "SPICE-Attribute",
    "Color": "SPICE-Color",
    "Cardinality": "SPICE-Count",
    "Size": "SPICE-Size",
}


def missing(metric: str) -> list[str]:
    """What "METEOR" or "SPICE" lacks on this machine, each with the way to get it."""
    lacks = [] if shutil.which("java") else [_GET_JAVA]
    if metric == "METEOR":
        files = [_METEOR_FOLDER / meteor.METEOR_JAR, _METEOR_FOLDER / "data" / "paraphrase-en.gz"]
        remedy = "its program and paraphrase table (`pip install --force-reinstall pycocoevalcap`)"
    else:
        library = Path(get_stanford_models.SPICEDIR, get_stanford_models.SPICELIB)
        files = [library / f"{get_stanford_models.JAR}{part}.jar" for part in ("", "-models")]
        remedy = "Stanford CoreNLP 3.6.0 (`python -m pycocoevalcap.spice.get_stanford_models` downloads it)"
    return lacks if all(file.exists() for file in files) else [*lacks, remedy]


def java_scores(references: _Captions, candidates: _Captions) -> _Values:
    """The overall and per-image values of whichever can run, from tokenized captions."""
    scores: _Values = {}
    for metric, scorer, advice in (
        ("METEOR", _meteor, "Check that `java -version` works and that 2 GB of memory are free"),
        ("SPICE", _spice, "It needs Java 8 first on the PATH, and 8 GB of memory"),
    ):
        if lacks := missing(metric):
            _logger.warning("%s is left out. It needs %s.", metric, " and ".join(lacks))
            continue
        _logger.info("Running %s in Java.", metric)
        try:
            scores |= scorer(references, candidates)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            _logger.warning("%s is left out, because Java failed: %s. %s.", metric, error, advice)
    return scores


def _meteor(references: _Captions, candidates: _Captions) -> _Values:
    scorer = meteor.Meteor()
    # Its own lock stays held after an error, and its finalizer would then wait for ever.
    scorer.lock = mock.Mock()
    try:
        return {"METEOR": scorer.compute_score(references, candidates)}
    except (OSError, ValueError) as error:
        scorer.meteor_p.kill()
        complaint = scorer.meteor_p.stderr.read().decode(errors="replace").strip()
        raise OSError(complaint.partition("\n")[0] or "it stopped without a message") from error
    finally:
        scorer.meteor_p.kill()
        for pipe in (scorer.meteor_p.stdin, scorer.meteor_p.stdout, scorer.meteor_p.stderr):
            with contextlib.suppress(OSError):
                pipe.close()


def _spice(references: _Captions, candidates: _Captions) -> _Values:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(spice, TEMP_DIR=f"{folder}/tmp", CACHE_DIR=f"{folder}/cache"),
        native_output_to_stderr(),  # Java prints to the standard output, where `--json` goes.
    ):
        _, images = spice.Spice().compute_score(references, candidates)
    scores = {}
    for part, name in _SPICE_PARTS.items():
        # NaN where an image's references have no proposition of this kind.
        values = [image[part]["f"] for image in images]
        if not np.isnan(values).all():
            scores[name] = (float(np.nanmean(values)), values)
    return scores
