"""Shape annotations hold. This runs itself in a new process, where the check is installed before any import."""

import subprocess
import sys
from pathlib import Path

CHECKED = """
    boxes model data.batches data.corpus data.order data.pairs data.regions inference.questions
    inference.predictor training.planning training.scst training.stages training.step
"""


def test_every_call_in_training_and_inference_has_its_annotated_shapes(tiny_data):
    command = [sys.executable, "-m", "tests.test_shapes", *tiny_data]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "a wrong shape is caught" in result.stdout


def trace_everything(data):
    import jax
    import numpy as np
    from jaxtyping import TypeCheckError

    from reformer_jax.config import InferredLabelsConfig
    from reformer_jax.inference import questions
    from reformer_jax.inference.decoding import Decoding
    from reformer_jax.model import Network, geometry
    from reformer_jax.model.randomness import random_key
    from reformer_jax.training.scst.ngrams import NgramTable
    from reformer_jax.training.stages.inferred_labels import LabelPairs
    from reformer_jax.training.step import Trainer
    from tests import tiny

    settings = {"model.region_order": "size", "data.box_jitter": 0.1, "captions.label_smoothing": 0.1}
    for stage in tiny.stages(tiny.config(data, **settings, graph_batch_share=0.0)):
        plan = stage.plan
        table = NgramTable.of(plan.source.corpus, plan.card) if plan.name == "scst" else None
        jax.eval_shape(
            Trainer(stage).gradients, Network.shapes(plan.card), stage.batches(0), table, random_key(0)
        )

    def ask_everything(weights, regions, captions, seeds, scores):
        network = Network.bind(card, weights)
        readings = [(network, network.encoder(regions))] * 2
        for decoding in (Decoding(n_best=4, tail=0.5, no_repeat_ngram=2), Decoding(samples=5, top_p=0.9)):
            questions.Describe(card, decoding, card.outputs)(readings, seeds, scores, regions.mask)
        questions.region_states(readings)
        questions.attention(readings, captions)
        questions.token_log_probabilities(readings, captions)
        LabelPairs(InferredLabelsConfig())(readings[:1], seeds)

    card = tiny.card(encoder_layers=1, decoder_layers=1, predicate_frequencies=(9.0, 3.0, 1.0))
    inputs = (
        tiny.regions([9, 2, 0], 9),
        tiny.packed([[[2]]] * 3, 13),
        np.zeros(3, "u4"),
        np.ones((3, 9), "f4"),
    )
    jax.eval_shape(ask_everything, Network.shapes(card), *inputs)
    try:
        geometry.box_vector(jax.numpy.ones((2, 5)))
    except TypeCheckError:
        print("a wrong shape is caught")


if __name__ == "__main__":
    from jaxtyping import install_import_hook

    install_import_hook([f"reformer_jax.{name}" for name in CHECKED.split()], "beartype.beartype")
    trace_everything(sys.argv[1:])
