"""Phrase links and graphs, by rule, from English captions and labelled boxes."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reformer_jax.boxes import VIEW_LABEL, areas, iou
from reformer_jax.scene import Phrase, Relation, Scene, name_key

# Other words for COCO's classes, and for those of the built-in detector.
_OTHER_WORDS = dict(
    entry.strip().split(": ")
    for entry in """
    person: man woman boy girl child kid guy lady player skier snowboarder surfer skateboarder skater rider
        toddler baby batter catcher pitcher umpire adult worker chef officer people men women children;
    airplane: plane jet jetliner airliner aircraft; bicycle: bike; motorcycle: motorbike bike scooter; car: van taxi;
    boat: ship sailboat; dog: puppy; cat: kitten; cow: cattle bull calf; sheep: lamb; horse: pony;
    bird: duck seagull pigeon parrot; couch: sofa; dining table: table; oven: stove; refrigerator: fridge;
    sports ball: ball; tennis racket: racket racquet; skis: ski; surfboard: board; skateboard: board;
    baseball bat: bat; baseball glove: glove mitt; fire hydrant: hydrant; parking meter: meter; cup: mug;
    cell phone: phone cellphone; tv: television monitor; laptop: computer; donut: doughnut; hot dog: hotdog;
    suitcase: luggage; handbag: purse bag; potted plant: plant; wine glass: glass; knife: knives; hat: cap;
    road: street; train track: track; water: ocean lake river; sand: beach; jacket: coat; pants: jeans;
    glasses: sunglasses; shirt: t-shirt; remote: controller""".split(";")  # noqa: SIM905
)
# A name is no more than a word in a longer one: a train station is not a train.
_COMPOUND_ENDS = frozenset(
    "station stop track tracks lot park room seat bowl box rack cart stand shop store slope lift feeder".split()  # noqa: SIM905
)
_PREPOSITIONS = (
    "on top of|in front of|next to|on|in|at|with|near|by|under|underneath|behind|beside|over|above|inside|"
    "down|through|across|along|against|from|into|onto"
)
_DETERMINERS = "a|an|the|some|his|her|their|its|two|three|four|five|several|many|another|one"
# What ends a phrase or lies outside any. Steering, too, keeps these from between a verb and its object.
BREAKS = frozenset(
    f"{_PREPOSITIONS}|of|to|for|and|or|is|are|has|have|that|who|while|as".replace(" ", "|").split("|")
)
_DEMOTING = BREAKS - {"of", "is", "are"}  # "a group of men" and "there is a man" still act.
_VERBS = dict(
    entry.split(":")
    for entry in """
    holds:holding eats:eating stands:standing walks:walking wears:wearing pulls:pulling throws:throwing
    kicks:kicking plays:playing looks:looking jumps:jumping rides:riding sits:sitting lies:lying lays:lying
    laying:lying catches:catching carries:carrying flies:flying swings:swinging swing:swinging hits:hitting
    cuts:cutting uses:using runs:running parked:parked""".split()  # noqa: SIM905
)
_BETWEEN = re.compile(
    rf"(?P<and>and |while )?(?:(?:that|who|is|are) )*(?:(?P<verb>\w\w+ing|{'|'.join(_VERBS)}) )?"
    rf"(?:(?P<place>{_PREPOSITIONS}) )?"
)
WORN = frozenset(("shirt", "shorts", "jacket", "pants", "hat", "glasses", "helmet", "tie", "shoe", "glove"))
_APART = re.compile("next to|near|by|beside|behind|in front of|above|over|looking|watching|flying|throwing")
_MANY = frozenset(
    ("people", "men", "women", "children", "cattle", "group", "crowd", "couple", "family", "team")
)
_DOMINANT = 4  # A caption does not mean a box that is this many times smaller than another of its name.


class _Mention(NamedTuple):
    phrase: Phrase  # With every box that it may mean.
    is_sure: bool


@functools.lru_cache(maxsize=2**12)
def spellings(label: str) -> tuple[str, ...]:
    """The ways in which a caption names a label, its own first."""
    names = [name_key(label), *_OTHER_WORDS.get(name_key(label), "").split()]
    plurals = [re.sub("(?<=[^aeiou])y$", "ie", re.sub("(s|x|ch|sh)$", r"\1e", name)) + "s" for name in names]
    return (*names, *plurals)


def names_one(phrase: str) -> bool:
    """Whether an English phrase surely means a single thing.

    >>> [names_one(each) for each in ("A red dress", "the dog", "a group of men", "the dogs", "sheep", "ein Hund")]
    [True, True, False, False, False, False]
    """
    words = phrase.lower().split()
    is_single = re.fullmatch(r"(an?|one|another|the|his|her) .*([^s]|ss)", " ".join(words))
    return bool(is_single) and _MANY.isdisjoint(words)


def ends_in(phrase: str, label: str) -> bool:
    return any(f" {phrase.lower()}".endswith(f" {spelling}") for spelling in spellings(label))


def label_spans(caption: str, scene: Scene) -> Iterator[tuple[int, int]]:
    """The phrases that end in a label of the scene, unless a noun may follow, as in "a snow skier"."""
    for (start, end, _), _ in _mentions(caption, scene):
        after = re.match(r" ([\w-]+)", caption[end:].lower())
        if not after or after[1] in BREAKS or after[1] in _VERBS or after[1].endswith("ing"):
            yield start, end


def with_phrases(scene: Scene) -> Scene:
    """Adds the links that the words leave no doubt of, unless the scene has links."""
    if scene.phrases is not None or not (scene.captions and scene.annotated.labels):
        return scene
    mentions = [_mentions(caption, scene.annotated) for caption in scene.captions]
    phrases = [[mention.phrase for mention in each if mention.is_sure] for each in mentions]
    return scene.replace(phrases=phrases) if any(phrases) else scene


def with_graph(scene: Scene) -> Scene:
    """Adds the relations that its captions state between its boxes, unless the scene has a graph."""
    boxed = scene.annotated
    if boxed.relations is not None or not boxed.labels:
        return scene
    stated = (relation for caption in scene.captions for relation in _stated(caption, boxed))
    if not (relations := list(dict.fromkeys(stated))):
        return scene
    boxed = boxed.replace(relations=relations)
    return scene.replace(truth=boxed) if scene.truth else boxed


def _mentions(caption: str, scene: Scene) -> list[_Mention]:
    named: dict[str, list[int]] = {}
    sizes = areas(scene.boxes)
    for box in np.argsort(-sizes, kind="stable").tolist():
        if scene.labels and scene.labels[box] != VIEW_LABEL:
            for spelling in spellings(scene.labels[box]):
                named.setdefault(spelling, []).append(box)
    matches = list(re.finditer(r"[\w'-]+|[^\w\s]", caption))
    words = [match[0].lower() for match in matches]
    found, end = [], len(words)
    while end:  # From the right, since a phrase's noun comes last.
        name = next((n for n in (" ".join(words[max(end - 2, 0) : end]), words[end - 1]) if n in named), None)
        if name is None or (end < len(words) and words[end] in _COMPOUND_ENDS):
            end -= 1
            continue
        start, boxes = _phrase_start(words, end - len(name.split())), named[name]
        is_plural = name in _MANY or (
            name.endswith("s") and name != name_key(scene.labels[boxes[0]])  # type: ignore[index]
        )
        boxes = [box for box in boxes if _DOMINANT * sizes[box] >= sizes[boxes[0]]]
        phrase = Phrase(matches[start].start(), matches[end - 1].end(), tuple(boxes))
        found.append(_Mention(phrase, is_plural or len(boxes) == 1))
        end = start
    return found[::-1]


def _phrase_start(words: Sequence[str], noun: int) -> int:
    """A determiner a few words back, or else the noun with the plain words before it."""
    for start in range(noun - 1, max(noun - 5, -1), -1):
        word = words[start]
        if re.fullmatch(_DETERMINERS, word):
            return start
        if word == "and" and start >= 2 and words[start - 2] in ("a", "the"):  # "a black and white cat"
            return start - 2
        if word in BREAKS or word in _VERBS or word.endswith(("ing", "s")) or not word[0].isalnum():
            return start + 1
    return 0 if noun < 5 else noun


def _stated(caption: str, scene: Scene) -> Iterator[Relation]:
    """From the verb and preposition between neighbouring phrases."""
    mentions, labels = [mention.phrase for mention in _mentions(caption, scene)], scene.labels or ()
    # A phrase after a preposition is not who acts: "a man with a dog riding a bike".
    leads = bool(mentions) and _DEMOTING.isdisjoint(caption[: mentions[0].start].lower().split())
    for place, (before, target) in enumerate(itertools.pairwise(mentions)):
        between = _BETWEEN.fullmatch(caption[before.end : target.start].lower().lstrip(" ,"))
        if not between or not (between["verb"] or between["place"]):
            continue
        verb, preposition = _VERBS.get(between["verb"], between["verb"]), between["place"]
        follows_clothes = name_key(labels[before.boxes[0]]) in WORN
        if verb or between["and"] or follows_clothes:
            if not leads or (place > 1 and not follows_clothes):
                continue
            before = mentions[0]
        elif place or not leads:  # "on" in "a man holding a cat on a bed" may be of either.
            continue
        predicate = " ".join(filter(None, (verb, preposition)))
        if predicate in ("in", "with") and name_key(labels[target.boxes[0]]) in WORN:
            predicate = "wearing"
        if predicate != "from" and (pair := _pair(scene, before, target, predicate)):
            yield Relation(pair[0], predicate, pair[1])


def _pair(scene: Scene, subject: Phrase, target: Phrase, predicate: str) -> tuple[int, int] | None:
    """Of the boxes that the phrases may mean, the two that overlap most. Contact needs boxes that touch."""
    if {*subject.boxes} & {*target.boxes}:
        return None
    overlaps = iou(scene.boxes[list(subject.boxes)], scene.boxes[list(target.boxes)])
    if not overlaps.any() and not (overlaps.size == 1 and _APART.search(predicate)):
        return None
    first, second = np.unravel_index(overlaps.argmax(), overlaps.shape)
    return subject.boxes[first], target.boxes[second]
