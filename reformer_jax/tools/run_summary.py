"""The end of `train`: held-out scores, a few captions with their graphs, and a page of figures."""

from typing import Any

from reformer_jax.analysis.tables import score_table
from reformer_jax.config import code_in
from reformer_jax.figures.explanation import as_text
from reformer_jax.figures.gallery import Gallery
from reformer_jax.inference.model import load
from reformer_jax.training.run import Run

_PRINTED, _DRAWN = 4, 8


def summary(run: Run, results: dict[str, Any]) -> str:
    """Writes `examples.html` in the work folder, and returns the text to print."""
    name, source = run.config.report_split, run.stages[-1].source
    folder, page = run.workdir / "model", run.workdir / "examples.html"
    parts = [f"Scores on the {name} split\n{score_table(results[name])}"] if name in results else []
    split = source.held_out(name) or source.held_out("val") or source.train
    if split is source.train:
        parts.append("The data has no held-out images, so these examples were trained on.")
    model, gallery = load(folder, code=code_in(run.config.model).values()), Gallery(html=page)
    for number, scene in enumerate(split.read(range(min(_DRAWN, len(split))))):
        shown = scene.annotated if source.role == "graphs" else scene
        explanation, reference = model.explain(shown), next(iter(shown.captions), None)
        if number < _PRINTED:
            parts.append(as_text(explanation.scene, reference))
        gallery.add(explanation, reference)
    gallery.finish()
    age = "" if run.has_trained else ", unchanged: this run had already finished"
    return "\n\n".join([*parts, f"The model is in {folder}{age}\nPictures of these examples are in {page}"])
