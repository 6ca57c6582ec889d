"""The files of a packed data set.

    reformer_jax.json                       the format version and a summary; written last
    dataset_info.json, features.json        TFDS's metadata
    NAME-SPLIT.array_record-00000-of-00001  the records
    NAME.SPLIT.annotations                  the same records without features
    NAME.SPLIT.counts.npy                   a row of `COUNTS` for each record
    notes.txt                               whatever was skipped or changed

NAME holds the start of the fingerprint, so new content never overwrites the files of old content.
"""

import numpy as np
from etils import epath

from reformer_jax.runtime import files

FORMAT_VERSION = 1
MANIFEST = "reformer_jax.json"
NOTES = "notes.txt"
MAX_CAPTIONS = 500  # Of an image. PASCAL-50S has 50.
# A split's files, each to be filled in with the fingerprint and the split's name.
RECORDS_FILE = "scenes_{:.12}-{}.array_record-00000-of-00001"
ANNOTATIONS_FILE = "scenes_{:.12}.{}.annotations"
COUNTS_FILE = "scenes_{:.12}.{}.counts.npy"
COUNTS = np.dtype(
    [(name, "<i4") for name in ("regions", "true_regions", "captions")]
    + [(name, "?") for name in ("graph", "truth", "labels", "features")]
)


def is_packed(path: epath.PathLike) -> bool:
    """Whether `path`, on a disk or in a bucket, is a folder that `pack` finished."""
    return files.exists(files.as_path(path) / MANIFEST)
