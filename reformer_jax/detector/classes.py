"""What the detectors look for when the user names nothing, and how sure they must be."""

from collections.abc import Iterable

from reformer_jax.errors import UserError

# Lin et al. 2014. OWL-ViT looks for these only where DETR is not there to.
COCO = (
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, "
    "stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, "
    "backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, "
    "baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, "
    "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, "
    "potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, "
    "oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
)
# OWL-ViT's scores are low, and differ by class. These are the least that were mostly right on validation
# photographs, model-judged. Classes that were often wrong at any score, such as "door", are not here.
# Nor is "floor": its box lies behind a whole room, and so everything seems to be on it.
OWL_VIT_FLOOR = 0.1
BEYOND_COCO = {
    **dict.fromkeys(["grass", "road", "shirt"], 0.045),
    **dict.fromkeys(["field", "water", "path"], 0.05),
    **dict.fromkeys(["sand", "sky", "fence", "snow", "sidewalk"], 0.06),
    **dict.fromkeys(["hat", "rock", "train track"], 0.075),
    **dict.fromkeys(["jacket", "sign", "mountain"], 0.09),
    **dict.fromkeys(["window", "shorts", "glasses"], 0.1),
    **dict.fromkeys(["pants", "helmet", "pillow"], 0.13),
    **dict.fromkeys(["plate", "tree"], 0.17),
    **dict.fromkeys(["wheel", "lamp", "cabinet", "counter", "shelf"], 0.2),
    **dict.fromkeys(["shoe", "glove", "desk", "building"], 0.25),
}
# Unlike a doubtful helmet or lamp, a doubtful one of these is usually there.
BACKDROPS = ["grass", "field", "water", "sand", "sky", "snow", "road", "sidewalk", "mountain", "tree"]


def split_classes(names: str | Iterable[str]) -> tuple[str, ...]:
    """Distinct names in lower case, from a list or from text with commas."""
    text = names if isinstance(names, str) else ",".join(names)
    classes = tuple(dict.fromkeys(filter(None, (" ".join(name.lower().split()) for name in text.split(",")))))
    if not classes:
        raise UserError('the list of classes is empty. Name what to look for, as in "zebra,grass".')
    return classes
