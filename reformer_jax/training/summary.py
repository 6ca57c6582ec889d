"""What `train` prints at its end: held-out scores, and a few captions with their graphs."""

from typing import Any

from reformer_jax.inference.model import load
from reformer_jax.metrics.tables import score_table
from reformer_jax.scene import Scene
from reformer_jax.training.run import Run

_EXAMPLES = 4
_RELATIONS = 3


def summary(run: Run, results: dict[str, Any]) -> str:
    name, source = run.config.report_split, run.stages[-1].source
    parts = [f"Scores on the {name} split\n{score_table(results[name])}"] if name in results else []
    split = source.held_out(name) or source.train
    scenes = [
        scene.graph if source.role == "graphs" else scene
        for scene in split.read(range(min(_EXAMPLES, len(split))))
    ]
    parts += map(_example, scenes, load(run.workdir / "model").describe(scenes))
    return "\n\n".join([*parts, f"The model is in {run.workdir / 'model'}"])


def _example(scene: Scene, found: Scene) -> str:
    labels = found.labels or [f"box {i}" for i in range(len(found.boxes))]
    graph = [
        f"{labels[s]} -{predicate}-> {labels[o]} ({p:.2f})" for s, predicate, o, p in found.relations or ()
    ]
    lines = {
        "caption": found.caption,
        "reference": "".join(scene.captions[:1]),
        "graph": ", ".join(graph[:_RELATIONS]),
    }
    return "\n".join([str(scene.id), *(f"  {name + ':':<11}{text}" for name, text in lines.items() if text)])
