"""`Groups`: lists by key in a temporary file, so that joining takes the same memory for any input."""

import io
import pathlib
import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from reformer_jax.errors import UserError
from reformer_jax.formats import safe_pickle
from reformer_jax.formats.piece import Piece
from reformer_jax.scene import Relation

_ALLOWED = {
    **safe_pickle.NUMPY,
    **{(kind.__module__, kind.__name__): kind for kind in (Piece, Relation, type(pathlib.Path()))},
}


class Groups:
    """Holds plain data, arrays and `Piece`s. SQLite unlinks the file at once, so nothing is left behind."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768; PRAGMA temp_store = FILE;"
            "CREATE TABLE items (key BLOB, value BLOB); CREATE INDEX by_key ON items (key);"
        )

    def __enter__(self) -> "Groups":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise UserError(
                f"A temporary file cannot be written ({error}). Make room, or set TMPDIR to a larger disk."
            ) from None

    def add(self, key: str, value: object) -> None:
        self._database.execute(
            "INSERT INTO items VALUES (?, ?)", (_bytes(key), pickle.dumps(value, protocol=4))
        )

    def __getitem__(self, key: str) -> list[Any]:
        """The values added under `key`, in order."""
        rows = self._database.execute("SELECT value FROM items WHERE key = ? ORDER BY rowid", (_bytes(key),))
        return [safe_pickle.Unpickler(io.BytesIO(value), _ALLOWED).load() for (value,) in rows]

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM items WHERE key = ?", (_bytes(key),)).fetchone())

    def __len__(self) -> int:
        return self._database.execute("SELECT count(DISTINCT key) FROM items").fetchone()[0]

    def __iter__(self) -> Iterator[str]:
        """The keys, in the order in which they first came."""
        for (key,) in self._database.execute("SELECT key FROM items GROUP BY key ORDER BY min(rowid)"):
            yield key.decode(errors="surrogatepass")


def _bytes(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
