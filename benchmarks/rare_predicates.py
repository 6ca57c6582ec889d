"""R@50 against mR@50 in PredCls, for `--tail` on a plain model and for models trained with `data.rare_weight`.

python -m benchmarks.rare_predicates DATASET PLAIN_MODEL WEIGHTED_WORKDIR... [--split test] [--plot F.svg]
"""

from matplotlib.figure import Figure

import reformer_jax
from benchmarks import common

_POWERS = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6)
Curve = dict[float, tuple[float, float]]  # By setting: mR@50 and R@50.


def plot(curves: dict[str, Curve], path: str) -> None:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, curve), offset in zip(curves.items(), ((-12, -12), (4, 5)), strict=True):
        (line,) = axes.plot(*zip(*curve.values(), strict=True), marker="o", label=name)
        for setting, point in curve.items():
            axes.annotate(f"{setting:g}", point, offset, textcoords="offset points", color=line.get_color())
    axes.set(xlabel="mR@50", ylabel="R@50")
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("dataset")
    parser.add_argument("plain")
    parser.add_argument("weighted", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--plot", metavar="F.svg")
    args = parser.parse_args()

    def recalls(model: str, tail: float = 0.0) -> tuple[float, float]:
        scores = reformer_jax.load(model).evaluate(args.dataset, args.split, task="predcls", tail=tail)
        return scores["predcls/mR@50"], scores["predcls/R@50"]

    tails = {power: recalls(args.plain, power) for power in _POWERS}
    runs = {reformer_jax.load_config(f"{run}/config.json").data.rare_weight: run for run in args.weighted}
    weighted = {weight: recalls(runs[weight]) for weight in sorted(runs)}
    curves = {"--tail": tails, "data.rare_weight": {0.0: tails[0.0], **weighted}}
    for name, curve in curves.items():
        for setting, (mean_recall, recall) in curve.items():
            print(f"{name} {setting:g}: R@50 {recall:.1f}, mR@50 {mean_recall:.1f}")
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
