import numpy as np

from data_prep.shipped.surroundings import Surroundings
from reformer_jax import Scene


def scene(caption, size, **boxes):
    return Scene(
        id=caption, width=size, height=size, captions=[caption], boxes=[*boxes.values()], labels=[*boxes]
    )


SKIER = scene("a skier", 100, person=[10, 10, 30, 50], hat=[10, 10, 30, 20], snow=[0, 50, 100, 100])
COW = scene("a cow", 100, cow=[0, 0, 50, 50], grass=[0, 60, 100, 100])
LENDERS = Surroundings([SKIER] * 3 + [COW] * 3)


def added(borrower, seed=0):
    found, own = LENDERS.added_to(borrower, np.random.default_rng(seed)), len(borrower.boxes)
    assert found.labels[:own] == borrower.labels and (found.boxes[:own] == borrower.boxes).all()
    return dict(zip(found.labels[own:], found.boxes[own:].tolist(), strict=True))


def test_surroundings_keep_their_place_in_the_picture_and_clothes_theirs_on_the_person():
    borrower = scene("one skier", 200, person=[100, 0, 140, 200])
    assert added(borrower) == {"hat": [100, 0, 140, 50], "snow": [0, 100, 200, 200]}


def test_nobody_s_clothes_are_left_out_and_a_true_box_is_not_doubled():
    assert added(scene("a skier", 200, snow=[0, 0, 9, 9])) == {}


def test_what_a_caption_names_is_often_but_not_always_found():
    borrower = scene("a cow by a cow in the snow", 100, cow=[0, 0, 9, 9])
    kinds = {tuple(added(borrower, seed)) for seed in range(20)}
    assert kinds == {("grass",), ("grass", "snow")}
