"""A stand-in for gs://, with the habits of a bucket under gcsfs. It opens no connection.

It has no folders, renames or appends. An upload appears when it closes, and listings are kept until this
process writes. Objects are local files, which TensorStore and ArrayRecord are pointed at.
"""

import io
import os
import socket

import fsspec
from array_record.python.array_record_module import ArrayRecordReader
from etils.epath import backend
from orbax.checkpoint._src.path import gcs_utils

from reformer_jax.data import records


class Bucket(fsspec.AbstractFileSystem):
    protocol, cachable = "gs", False

    def __init__(self, root):
        super().__init__()
        self.root = root

    def local(self, path):
        return self.root / self._strip_protocol(os.fspath(path))

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        listing = self.dircache.get(path) or [self._entry(child) for child in self.local(path).glob("*")]
        if not (listing := list(filter(None, listing))):
            raise FileNotFoundError(path)
        self.dircache[path] = listing
        return listing if detail else [entry["name"] for entry in listing]

    def info(self, path, **_):
        if entry := self._entry(self.local(path)):
            return entry
        raise FileNotFoundError(path)

    def _entry(self, local):
        name = local.relative_to(self.root).as_posix()
        if local.is_file():
            return {"name": name, "type": "file", "size": local.stat().st_size}
        has_objects = any(names for _, _, names in os.walk(local))
        return {"name": name, "type": "directory", "size": 0} if has_objects else None

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            return io.BytesIO(self.local(path).read_bytes())
        assert mode == "wb", "a bucket's objects cannot be appended to"
        bucket = self

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    bucket.local(path).parent.mkdir(parents=True, exist_ok=True)
                    bucket.local(path).write_bytes(self.getvalue())
                    bucket.invalidate_cache()
                super().close()

        return Upload()

    def _rm(self, path):
        if not self.local(path).is_dir():
            self.local(path).unlink()
        self.invalidate_cache()

    def mv(self, *_, **__):
        raise AssertionError("a bucket's objects cannot be renamed")


def install(monkeypatch, root):
    """Each patch fails if a library has moved its target, so nothing can slip through to a real bucket."""
    bucket = Bucket(root)

    def refuse(*_):
        raise AssertionError("a connection was opened")

    def key_value_store(path):
        return {"driver": "file", "path": str(bucket.local(path))}

    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", {"gcs": bucket}.__getitem__)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", key_value_store)
    monkeypatch.setattr(
        records,
        "ArrayRecordReader",
        lambda path, *rest, **options: ArrayRecordReader(str(bucket.local(path)), *rest, **options),
    )
    return bucket
