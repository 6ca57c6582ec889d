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
# Clothes, parts and surroundings, as Visual Genome and VRD name them.
BEYOND_COCO = (
    "shirt, jacket, pants, shorts, hat, helmet, glasses, shoe, wheel, window, door, grass, snow, water, "
    "sand, road, sky, tree, building, mountain, fence, plate, pillow, lamp, cabinet, counter, shelf, "
    "flower, sign, mirror, towel "
)


def split_classes(names: str | Iterable[str]) -> tuple[str, ...]:
    """Distinct names in lower case, from a list or from text with commas."""
    text = names if isinstance(names, str) else ",".join(names)
    classes = tuple(dict.fromkeys(filter(None, (" ".join(name.lower().split()) for name in text.split(",")))))
    if not classes:
        raise UserError('the list of classes is empty. Name what to look for, as in "zebra,grass".')
    return classes
