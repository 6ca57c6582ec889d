"""Both documented routes to COCO plus Visual Genome, from generated downloads to a trained model."""

import dataclasses

import pytest

import reformer_jax
from data_prep import coco, visual_genome
from reformer_jax.config_files import to_schema
from reformer_jax.formats.joining import read_regions
from reformer_jax.training.run import Run
from tests.formats import files


def labelled_detections(folder, genome, captioned):
    near = [dataclasses.replace(image, boxes=image.boxes + 3) for image in genome]
    on_genome, on_coco = files.ten_columns(folder / "vg", near), files.ten_columns(folder / "coco", captioned)
    return {"detections": on_genome["regions"]}, on_coco


def one_extractors_features(folder, genome, captioned):
    return files.six_columns(folder / "vg", genome), files.six_columns(folder / "coco", captioned)


@pytest.fixture(params=[labelled_detections, one_extractors_features])
def config(request, tmp_path):
    genome, captioned = files.images(range(1, 11)), files.images(range(101, 109))
    captioned[0].captions.append("Собака на траве")
    files.visual_genome(tmp_path, genome)
    files.image_data(tmp_path, genome, {1: 107, 2: 108})
    files.karpathy(tmp_path, captioned, ["train"] * 6 + ["val", "test"])
    files.names(tmp_path)
    on_genome, on_coco = request.param(tmp_path, genome, captioned)
    graphs, captions = str(tmp_path / "graphs"), str(tmp_path / "captions")
    assert visual_genome.main([graphs, str(tmp_path), "--held-out=1", *files.arguments(on_genome)]) == 0
    assert coco.main([captions, str(tmp_path), *files.arguments(on_coco)]) == 0

    settings = {"data.graphs": graphs, "data.captions": captions, "scst.steps": 0}
    settings |= {"model.encoder_layers": 1, "model.decoder_layers": 1}
    for stage in ("relations", "captions"):
        settings |= {f"{stage}.steps": 2, f"{stage}.batch_size": 4}
    return reformer_jax.load_config("joint", settings)


def test_the_stages_have_inputs_in_common(config, tmp_path):
    relations, captions = Run(to_schema(config), tmp_path / "run").stages
    assert captions.keeps_graph and relations.card.feature_source == "bottom-up"
    assert set(captions.card.predicates) == {"on", "next to"}
    assert {"café", "собака"} <= set(captions.card.words)


@pytest.mark.slow
def test_both_stages_train(config, tmp_path):
    reformer_jax.train(config, tmp_path / "run")
    regions = read_regions(tmp_path.glob("coco/*.tsv*"))
    scene = reformer_jax.load(tmp_path / "run" / "model").describe(next(regions))
    assert scene.caption is not None and scene.relations
