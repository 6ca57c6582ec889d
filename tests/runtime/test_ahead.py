import threading

import pytest

from reformer_jax.errors import UserError
from reformer_jax.runtime import ahead


def test_prefetching_keeps_the_order():
    assert list(ahead.prefetch(lambda step: step * step, range(3, 40))) == [n * n for n in range(3, 40)]
    assert list(ahead.prefetch(abs, [])) == []


@pytest.mark.parametrize(("cores", "from_bucket", "together"), [(6, False, 6), (1, True, 16)])
def test_every_core_gets_a_reader(cores, from_bucket, together, monkeypatch):
    monkeypatch.setattr(ahead, "cores", lambda: cores)
    meeting = threading.Barrier(together, timeout=60)  # It opens only once that many wait at it.
    assert set(ahead.prefetch(lambda _: meeting.wait(), range(together), from_bucket)) == set(range(together))


def test_an_item_comes_once_the_next_has_started():
    started = []
    items = ahead.one_behind(started.append(number) or number for number in range(3))
    assert [(item, len(started)) for item in items] == [(0, 2), (1, 3), (2, 3)]


def test_what_was_started_before_bad_input_still_comes():
    def started():
        yield from range(2)
        raise UserError("bad")

    items = ahead.one_behind(started())
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(UserError, match="bad"):
        next(items)
