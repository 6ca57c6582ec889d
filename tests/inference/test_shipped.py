"""The two shipped models."""

import re

import numpy as np
import pytest
import skimage.data

from reformer_jax import Scene, UserError, load
from reformer_jax.detector.networks.weights import HUB_MODELS
from reformer_jax.feature_source import Recipe
from reformer_jax.inference.folder import load_model
from reformer_jax.inference.readme import readme
from reformer_jax.tools.finetune import is_new_domain


def scene(source, **fields):
    features = np.random.default_rng(0).normal(size=(2, 768)).astype(np.float16)
    regions = {"boxes": [[100, 20, 200, 250], [60, 120, 320, 380]], "labels": ["person", "horse"]}
    given = {"features": features, "feature_source": source} if source != "none" else {}
    return Scene(id=1, width=400, height=400, **regions, **given, **fields)


def source_of(name):
    return load_model(name)[0].feature_source


@pytest.mark.parametrize(("name", "other"), [("pretrained", "flickr8k"), ("flickr8k", "pretrained")])
def test_a_shipped_model_reads_only_its_own_features_and_names_the_one_that_reads_others(name, other):
    with pytest.raises(UserError, match=f"The shipped model `{other}` reads these"):
        load(name).describe(scene(source_of(other)))
    with pytest.raises(UserError, match="has 768-number features, but"):
        load(name).describe(scene(None))


def test_boxes_and_labels_are_enough():
    """Without pixels, "on" and "riding" nearly tie for a rider. Neither suits someone who stands by."""
    model, rider = load(), scene("none")
    bystander = rider.replace(boxes=[[10, 150, 70, 380], [120, 120, 380, 380]])
    printed = str(model.explain(rider))
    assert re.search("caption: .* riding .*horse", printed) and 'horse" = horse' in printed
    assert re.search("person -(riding|on)-> horse", printed)
    (beside,) = model.describe(bystander).graph  # Either way round, it says the same.
    assert beside.predicate in ("next to", "near", "beside")
    riding = 1 + model.card.predicates.index("riding")
    mounted, standing = (each[0, 1, riding] for each in model.predicate_probabilities([rider, bystander]))
    assert mounted > 0.2 > 4 * standing


def test_the_first_photograph_downloads_at_most_1600_megabytes():
    assert sum(HUB_MODELS[name].megabytes for name in Recipe.parse(source_of("pretrained")).networks) <= 1600


def test_photographs_that_it_never_saw():
    try:
        cat, coffee = load().describe([skimage.data.chelsea(), skimage.data.coffee()])
    except UserError as error:
        if "could not download" not in str(error):
            raise
        pytest.skip(f"needs the model hub: {error}")
    assert "cat" in cat.caption.split() and "cat" in cat.labels
    subject, predicate, target, _ = coffee.relations[0]
    true = [("cup", "on", "dining table"), ("dining table", "with", "cup")]
    assert (coffee.labels[subject], predicate, coffee.labels[target]) in true


def test_every_copy_keeps_the_terms(tmp_path):
    model = load("flickr8k")
    model.with_network(model.network()).save(tmp_path / "tuned")
    with open(tmp_path / "tuned" / "README.md", "a") as card:
        card.write("\n## Our licence\nFor the museum's staff.\n\n## Notes\n\nIt rained.\n")
    load(tmp_path / "tuned").save(tmp_path / "again")
    text = (tmp_path / "again" / "README.md").read_text()
    assert (
        text.count("non-commercial research only") == 1 and "museum's staff" in text and "rained" not in text
    )
    text = readme(*load_model("pretrained"), {}, origin="/home/me/run")
    assert "non-commercial" in text and "from another model" in text


def test_a_readme_that_stays_gains_the_terms(tmp_path):
    (tmp_path / "README.md").write_text("# Our model\n")
    load("flickr8k").save(tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert text.startswith("# Our model\n") and "non-commercial research only" in text


def test_fine_tuning_tells_a_new_domain_from_a_renamed_thing():
    model, things = load(), ["dog", "cat", "horse", "bus", "pizza"]
    scenes = [scene("none").replace(id=n, labels=[things[n % 5], "bench"]) for n in range(50)]
    own = [found.caption for found in model.describe(scenes, beam=1)]

    def is_new(captions):
        given = [each.replace(captions=[text]) for each, text in zip(scenes, captions, strict=False)]
        return is_new_domain(model, given)

    foreign = [f"specimen {n % 5} seen from orbit" for n in range(50)]
    assert is_new(foreign) and not is_new(foreign[:49])
    assert not is_new([text.replace("dog", "whippet") for text in own])
