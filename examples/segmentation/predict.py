"""Write a classified copy of a scan of any size, and a picture of the prediction and the truth."""

import argparse
import importlib
import json
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from examples.segmentation import data, las, runs
from examples.segmentation.blocks import Blocks
from examples.segmentation.picture import draw
from examples.segmentation.survey import HEIGHTS, NOISE, Survey
from examples.segmentation.units import UNITS

WATER, BRIDGE = 9, 17
_CODES = np.array([codes[-1] for codes in data.CLASSES.values()], np.uint8)
_DRAWN_POINTS = 100_000


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="model.safetensors from either trainer")
    parser.add_argument("tile", type=Path, help="a LAS, LAZ or COPC file")
    parser.add_argument("out", type=Path, help="a .las or .laz file; the .png goes beside it")
    parser.add_argument("--framework", choices=["torch", "mlx"], default="torch")
    parser.add_argument(
        "--keep",
        type=int,
        nargs="+",
        default=sorted([*NOISE, WATER, BRIDGE]),
        metavar="CLASS",
        help="the LAS classes to leave as they are; default: noise, water and bridge, %(default)s",
    )
    parser.add_argument(
        "--overwrite", dest="keep", action="store_const", const=[], help="keep no class"
    )
    parser.add_argument("--unit", choices=UNITS, help="of x, y and z; default: the header's")
    parser.add_argument("--heights", choices=HEIGHTS, help="default: as the model was trained")
    parser.add_argument(
        "--max-voxels",
        type=runs.positive(int),
        default=runs.MAX_VOXELS,
        help="in one call of the model; default: %(default)s",
    )
    return parser.parse_args(arguments)


def load_classifier(
    framework: str, path: Path, max_voxels: int = runs.MAX_VOXELS
) -> tuple[runs.Classifier, float]:
    """The model that either trainer saved, in either framework, and its voxel size."""
    trainer = importlib.import_module(f"examples.segmentation.train_{framework}")
    prefix = "mlx_" if framework == "mlx" else ""
    try:
        metadata = getattr(trainer.checkpoint, f"{prefix}read_metadata")(path)
        model = trainer.build_model(json.loads(metadata["widths"]))
        getattr(trainer.checkpoint, f"{prefix}load_weights")(model, path)
        return trainer.classifier(model, max_voxels), json.loads(metadata["voxel_size"])
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"Cannot load {path} as a trainer's model.safetensors: {error}") from error


def chunks_of(path: Path, stage: str, fields: Any = las.MODEL_FIELDS) -> Iterator[Any]:
    """The file's points, with a bar on a terminal."""
    total = las.read_header(path).point_count
    with tqdm(desc=stage, total=total, unit=" points", unit_scale=True, disable=None) as bar:
        for points in las.read_chunks(path, fields=fields):
            yield points
            bar.update(len(points))


def write_results(
    options: argparse.Namespace, header: Any, survey: Survey, classes: Iterable[np.ndarray]
) -> None:
    out, picture = options.out, options.out.with_suffix(".png")
    confusion, drawn = np.zeros((len(_CODES),) * 2, int), []
    step = header.point_count // _DRAWN_POINTS + 1
    with (
        runs.replacing(out, ".part") as draft,
        draft.open("wb") as file,
        las.writing(file, header, compress=out.suffix.lower() == ".laz") as writer,
    ):
        chunks = chunks_of(options.tile, "Writing", las.ALL_FIELDS)
        for points, predicted in zip(chunks, classes, strict=True):
            old, labels = np.array(points.classification), data.labels_of(points)
            confusion += data.confusion(predicted, labels)
            some = (survey.points(points[::step]), labels[::step], predicted[::step])
            drawn.append([each.copy() for each in some])
            points.classification = np.where(np.isin(old, options.keep), old, _CODES[predicted])
            writer.write_points(points)
    with runs.replacing(picture) as draft:
        points, labels, predicted = map(np.concatenate, zip(*drawn, strict=True))
        draw(points, labels, predicted, path=draft)
    if ious := data.ious_of(confusion):
        print(data.describe_ious(ious))
    print(f"Wrote {out} and {picture}")


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    tile, out = options.tile, options.out
    header = las.header_of_copy(str(tile), las.read_header(tile))
    if out.suffix.lower() not in las.SUFFIXES or out.is_dir():
        raise SystemExit(f"The output must be a file that ends in .las or .laz, got {out}.")
    if any(path.exists() and path.samefile(tile) for path in (out, out.with_suffix(".png"))):
        raise SystemExit(f"{out} would overwrite the input. Choose another name.")
    classify, voxel_size = load_classifier(options.framework, options.model, options.max_voxels)
    trained = runs.stored_options(options.model)
    heights = options.heights or trained["heights"]

    survey = Survey(str(tile), header, chunks_of(tile, "Surveying"), heights, options.unit)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, since the system's temporary folder may be in memory.
        with tempfile.TemporaryFile(dir=out.parent) as scratch:
            blocks = Blocks(survey, voxel_size, trained["widths"], scratch)
            for points in chunks_of(tile, "Voxelizing"):
                blocks.add(data.surveyed(tile.name, points, survey))
            for block in tqdm(blocks.all, "Classifying", unit=" blocks", disable=None):
                blocks.classify(block, classify)
            write_results(options, header, survey, blocks.classes())
    except OSError as error:
        raise SystemExit(f"Cannot write {out}: {error}") from error
    except ValueError as error:
        raise SystemExit(f"Cannot classify {tile}: {error}") from error


def exit_cleanly_on_signals() -> None:
    """A scheduler or a closed terminal would leave the draft behind, and Ctrl-C a traceback."""
    for number in signal.Signals:
        is_ending = number.name in ("SIGINT", "SIGTERM", "SIGHUP")
        if is_ending and signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda received, _: sys.exit(128 + received))


if __name__ == "__main__":
    exit_cleanly_on_signals()
    main()
