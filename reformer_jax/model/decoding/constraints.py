"""What a caption must say, as an automaton over its words for `beam_search`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from reformer_jax.errors import UserError
from reformer_jax.model.inputs import END

DONE = 1  # The state in which a caption may end. It starts in state 0.
_MOST_STATES = 64
Words = tuple[int, ...]
_Progress = tuple[int, Words]  # How many parts have been said, and the beginning of the next.


class Demand(NamedTuple):
    """Parts to say in order, each in any of its wordings. None of `breaks` may come between the last two."""

    parts: Sequence[Collection[Words]]
    breaks: Collection[int] = ()

    def after(self, progress: _Progress, word: int) -> _Progress:
        said, begun = progress
        if said == len(self.parts):
            return progress
        for words in ((*begun, word), (word,)):
            if words in self.parts[said]:
                return said + 1, ()
            if any(wording[: len(words)] == words for wording in self.parts[said]):
                return said, words
        if word in self.breaks and 0 < said == len(self.parts) - 1:
            return self.after((said - 1, ()), word)
        return said, ()


def transitions(demands: Sequence[Demand], word_count: int) -> Int[np.ndarray, "states words"]:
    """The state that follows each state and word, or -1. Unused states pad it, so that few shapes compile."""
    wordings = [wording for demand in demands for part in demand.parts for wording in part]
    special = {word for words in (*wordings, *(demand.breaks for demand in demands)) for word in words}
    states: list[tuple[_Progress, ...]] = [
        tuple((0, ()) for _ in demands),
        tuple((len(demand.parts), ()) for demand in demands),
    ]
    table = np.full((_MOST_STATES, word_count), -1, np.int8)
    for number, state in enumerate(states):  # The list grows as states are reached.
        for word in (END, *special):  # END stands for every other word.
            following = tuple(demand.after(own, word) for demand, own in zip(demands, state, strict=True))
            if following not in states:
                states.append(following)
            table[number, slice(None) if word == END else word] = states.index(following)
        if len(states) > _MOST_STATES:
            raise UserError("That is too much to ask of one caption. Name fewer boxes or relations.")
    table[np.arange(_MOST_STATES) != DONE, END] = -1
    return table[: 1 << (len(states) - 1).bit_length()]
