"""Name tables, which give one name to what several data sets spell differently."""

import csv
import io

from etils import epath

from reformer_jax.errors import UserError
from reformer_jax.runtime.files import as_path
from reformer_jax.scene import Renaming, name_key

_COLUMNS, _KINDS = ["kind", "from", "to"], ("label", "predicate")


def read_names(path: epath.PathLike) -> tuple[Renaming, ...]:
    """A CSV with the columns kind, from and to."""
    try:
        text = as_path(path).read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"The name table {path} cannot be read ({error}). Name a CSV saved as UTF-8."
        ) from None
    reader = csv.reader(io.StringIO(text, newline=None))
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    if line := next((line for line, row in rows if "\0" in "".join(row)), None):
        raise UserError(
            f"{path}, line {line} holds a NUL character (a zero byte). Remove it, or save it as UTF-8."
        )
    if not rows or [cell.lower() for cell in rows[0][1][:3]] != _COLUMNS:
        raise UserError(f"{path} lacks its header. Begin it with the line {','.join(_COLUMNS)}, with commas.")
    names: dict[tuple[str, str], str] = {}
    for line, row in rows[1:]:
        kind, old, new = [*row, "", ""][:3]
        if (kind := kind.lower()) not in _KINDS or not old or not new:
            raise UserError(
                f"{path}, line {line} is {','.join(row)!r}. Write label or predicate, a name, and its new name."
            )
        if (earlier := names.setdefault((kind, name_key(old)), new)) != new:
            raise UserError(f"{path}, line {line}: {old!r} is renamed {earlier!r} already. Keep one line.")
    for (kind, old), new in names.items():
        if name_key(further := names.get((kind, name_key(new)), new)) != name_key(new):
            raise UserError(
                f"{path} renames {old!r} to {new!r}, and that to {further!r}. Give each name its last form."
            )
    return tuple((kind, old, new) for (kind, old), new in names.items())
