"""`Groups`: lists by key in a temporary file, so that joining takes the same memory for any input."""

import contextlib
import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from reformer_jax.errors import UserError


class Groups(contextlib.AbstractContextManager):
    """SQLite unlinks the file at once, so nothing is left behind and nobody else can write to it."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384; PRAGMA temp_store = FILE;"
            "CREATE TABLE items (key BLOB, value BLOB); CREATE INDEX by_key ON items (key);"
        )

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise UserError(f"A temporary file cannot be written ({error}). Make room in TMPDIR.") from None

    def add(self, key: str, value: object) -> None:
        self._database.execute("INSERT INTO items VALUES (?, ?)", (_bytes(key), pickle.dumps(value)))

    def __getitem__(self, key: str) -> list[Any]:
        """The values added under `key`, in order."""
        rows = self._database.execute("SELECT value FROM items WHERE key = ? ORDER BY rowid", (_bytes(key),))
        return [pickle.loads(value) for (value,) in rows]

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
