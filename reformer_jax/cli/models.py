"""The commands that use, score and share a model."""

import argparse
import dataclasses
import json
import logging

from reformer_jax.cli import flags
from reformer_jax.errors import UserError

_logger = logging.getLogger(__name__)
_MODEL_HELP = "a model folder, hf://OWNER/NAME, pretrained or flickr8k; several are an ensemble"


def predict_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="photographs, folders, scene or region files, data sets")
    add("--model", action="append", metavar="MODEL", help=f"{_MODEL_HELP} (default: pretrained)")
    add("--split", metavar="NAME", help="of a packed data set (default: all)")
    add("--classes", metavar="A,B", help="what to look for in photographs (default: the model's own list)")
    add("--about", type=_names, default=(), metavar="A,B", help="labels of boxes that the caption must name")
    add("--stating", type=_names, action="append", default=[], metavar="A,VERB,B", help="a relation to say")
    add("--sizes", nargs="+", default=[], metavar="F", help="image sizes, for regions that lack them")
    add("--labels", metavar="F", help="names for the class numbers in region files")
    add("--feature-source", metavar="NAME", help="the extractor of the region files, as it was given to pack")
    add("--out", metavar="F.jsonl", help="write a scene file")
    add("--coco", metavar="F.json", help="write captions in the COCO server's format")
    add("--html", metavar="F.html", help="write one page of figures that also shows the attention")
    add("--png", metavar="DIR", help="write a figure for each image, or F.png for a single one")
    flags.add_decoding(parser, batch_size=32)
    parser.epilog = "With no output flag, it prints a summary on a terminal, and a scene file anywhere else."


def run_predict(args: argparse.Namespace) -> int:
    from reformer_jax.inference.decoding import Decoding, check_batch_size
    from reformer_jax.inference.model import load
    from reformer_jax.runtime.devices import keep_freed_memory
    from reformer_jax.tools.predict import InputFiles, checked_outputs, predict_files

    keep_freed_memory()
    choices = flags.decoding(args) | flags.values(args, "about", "stating")
    Decoding(**flags.decoding(args))  # Refuses before a model is read.
    check_batch_size(args.batch_size)
    inputs = InputFiles(args.inputs, args.sizes, args.labels, args.feature_source, args.split)
    outputs = checked_outputs(inputs, flags.values(args, "out", "coco", "html", "png"))
    model = load(args.model, precision=args.precision, classes=args.classes, code=args.code)
    model.predictor = dataclasses.replace(model.predictor, caches_traces=not args.code)
    predict_files(model, inputs, outputs, args.batch_size, choices)
    return 2 if inputs.unreadable else 0


def evaluate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help=_MODEL_HELP)
    add("dataset", metavar="DATASET", help="a packed data set")
    add("--split", default="test", help="default: test")
    add("--task", choices=["predcls", "sgcls", "sgdet"], help="default: all that the data allows")
    add("--out", metavar="F.jsonl", help="keep each prediction and its scores; more tasks go to F.TASK.jsonl")
    add("--no-java", action="store_true", help="leave out METEOR and SPICE, which are slow")
    add("--json", action="store_true", help="print one JSON object")
    flags.add_decoding(parser, batch_size=64)
    flags.add_cluster(parser)


def run_evaluate(args: argparse.Namespace) -> None:
    from reformer_jax.analysis.tables import score_table
    from reformer_jax.inference.model import load
    from reformer_jax.runtime import devices, hosts

    devices.keep_freed_memory(flags.in_cluster(args))
    with flags.joined(args):
        options = flags.values(args, "split", "task", "batch_size", "out") | flags.decoding(args)
        hosts.check_alike(options | {"precision": args.precision})
        model = load(args.models, precision=args.precision, code=args.code)
        scores = model.evaluate(args.dataset, java=not args.no_java, **options)
        if hosts.is_leader():
            print(json.dumps(scores) if args.json else score_table(scores))


def score_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", metavar="RESULTS", help="predictions: a scene file or COCO results")
    add(
        "--references",
        action="append",
        required=True,
        metavar="F",
        help="a packed data set, a scene file or any caption format; repeat it to add a file of labels",
    )
    add("--against", metavar="OTHER_RESULTS", help="compare with these by a paired t-test")
    add("--split", metavar="NAME", help="of the references (default: whichever has the results' images)")
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add("--no-java", action="store_true", help="leave out METEOR and SPICE, which are slow")
    add("--synonyms", metavar="F", help="for CHAIR: a line for each object, of its label and its other words")
    add = parser.add_argument_group("scene graphs").add_argument
    add("--predicates", metavar="F", help="names that mR@K averages over, one a line")
    add("--seen", metavar="F", help="the training graphs, for zR@K (default: a packed train split)")
    add(
        "--names",
        metavar="MODEL_OR_CSV",
        help="rename labels and predicates as this model or name table does",
    )
    add = parser.add_argument_group("error analysis").add_argument
    add("--html", metavar="F", help="write it as one self-contained page")
    add("--photos", metavar="DIR", help="put the photographs of this folder on that page")
    add("--figures", metavar="DIR", help="write its figures as SVG and PDF")
    add("--tables", metavar="DIR", help="write its tables as LaTeX and CSV")


def run_score(args: argparse.Namespace) -> None:
    from reformer_jax.analysis.score import score
    from reformer_jax.runtime import outputs

    if args.photos and not args.html:
        raise UserError("--photos puts photographs on the page. Add --html F.html.")
    named = flags.values(args, "against", "predicates", "seen", "names", "synonyms")
    inputs = [args.results, *args.references, *filter(None, named.values())]
    written = [outputs.check(args.html, inputs)] if args.html else []
    written += [outputs.check(folder, kind="folder") for folder in (args.figures, args.tables) if folder]
    analysis = score(
        args.results, args.references, split=args.split, java=not args.no_java, photos=args.photos, **named
    )
    print(json.dumps(analysis.as_dict()) if args.json else analysis, flush=True)
    if args.html:
        analysis.save(args.html)
    if args.figures:
        analysis.save_figures(args.figures)
    if args.tables:
        analysis.save_tables(args.tables)
    for path in written:
        _logger.info("Wrote %s", path)


def import_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS.pth", help="a state_dict, such as model-best.pth")
    parser.add_argument("infos", metavar="INFOS.pkl", help="the infos file that was saved with it")
    parser.add_argument("out", metavar="OUT", help="the model folder to make")


def run_import(args: argparse.Namespace) -> None:
    from reformer_jax.tools.importing import import_checkpoint

    import_checkpoint(args.weights, args.infos, args.out)


def upload_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("name", metavar="hf://OWNER/NAME", help="the repository, which is made if need be")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--private", action="store_true", help="the default: only you and those you invite can read it")
    add("--public", action="store_true", help="let anyone read the weights, and the words of your captions")
    flags.add_code(parser)


def run_upload(args: argparse.Namespace) -> None:
    from reformer_jax.inference.folder import upload

    print(upload(args.model, args.name, private=not args.public, code=args.code))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
