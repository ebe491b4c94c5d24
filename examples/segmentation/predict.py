"""Write a classified copy of a tile, and a picture of the prediction beside the truth."""

import argparse
import importlib
import json
from pathlib import Path

import numpy as np

from examples.segmentation import data, runs
from examples.segmentation.picture import draw


def load_classifier(framework: str, path: Path) -> tuple[runs.Classifier, float]:
    """The model that either trainer saved, in either framework, and its voxel size."""
    trainer = importlib.import_module(f"examples.segmentation.train_{framework}")
    prefix = "mlx_" if framework == "mlx" else ""
    try:
        metadata = getattr(trainer.checkpoint, f"{prefix}read_metadata")(path)
        model = trainer.build_model(json.loads(metadata["widths"]))
        getattr(trainer.checkpoint, f"{prefix}load_weights")(model, path)
        return trainer.classifier(model), json.loads(metadata["voxel_size"])
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"Cannot load {path} as a trainer's model.safetensors: {error}") from error


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="model.safetensors from either trainer")
    parser.add_argument("tile", type=Path)
    parser.add_argument("out", type=Path, help="a .las or .laz file; the .png goes beside it")
    parser.add_argument("--framework", choices=["torch", "mlx"], default="torch")
    options = parser.parse_args(arguments)
    scan, picture = data.read_scan(options.tile), options.out.with_suffix(".png")
    if options.out.suffix.lower() not in (".las", ".laz"):
        raise SystemExit(f"The output must end in .las or .laz, got {options.out}.")
    if any(path.exists() and path.samefile(options.tile) for path in (options.out, picture)):
        raise SystemExit(f"{options.out} would overwrite the input. Choose another name.")

    classify, voxel_size = load_classifier(options.framework, options.model)
    tile = data.as_tile(options.tile.name, scan)
    predicted = runs.classify_points(classify, tile, voxel_size)
    scan.classification = np.array([codes[-1] for codes in data.CLASSES.values()])[predicted]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with runs.replacing(options.out) as draft:
        scan.write(draft)
    draw(tile, predicted, picture)
    if ious := data.class_ious(predicted, tile.labels):
        print(data.describe_ious(ious))
    print(f"Wrote {options.out} and {picture}")


if __name__ == "__main__":
    main()
