"""Checking a written model against the one that it came from."""

import numpy as np
import onnxruntime
import torch

from .capture import OnArrays

_MOST_ROWS = 2000
# Of the largest value. Rounding in another order stays far below it.
_TOLERANCE = 1e-3


def other_cloud(
    feats: torch.Tensor, coords: torch.Tensor, keeps_samples: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Part of the example's first sample and its mirror image, each shuffled, in the same bounds.

    It has another number of samples too, unless the model may have fixed that.
    """
    rng, cells = np.random.default_rng(0), coords.cpu().numpy().astype(np.int64)
    last = int(cells[:, 0].max())
    part = cells[cells[:, 0] == cells[:, 0].min()]
    part = part[np.lexsort(part.T[::-1])][: min(_MOST_ROWS, len(part) * 2 // 3 + 1)]
    mirrored = (cells.min(0) + cells.max(0) - part)[::-1][: len(part) // 2 + 1]
    part[:, 0], mirrored[:, 0] = 0, last if keeps_samples else 2 if last == 1 else 1
    sites = rng.permutation(np.unique(np.concatenate([part, mirrored]), axis=0))
    sites = sites[np.argsort(sites[:, 0], kind="stable")]  # Models count samples by the last row.
    rows = torch.from_numpy(rng.integers(len(feats), size=len(sites))).to(feats.device)
    # Uneven, since an example's features are often all ones or all zeros.
    noise = torch.from_numpy(rng.random((len(sites), *feats.shape[1:]), np.float32))
    other = feats.detach()[rows] + 0.1 * noise.to(feats.device)
    return other, torch.from_numpy(sites.astype(np.int32)).to(coords.device)


def check_file(content: bytes, module: OnArrays, feats: torch.Tensor, coords: torch.Tensor) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    inputs = {"feats": feats.cpu().numpy(), "coords": coords.cpu().numpy()}
    expected = module(feats.clone(), coords.clone())
    for name, actual in zip(expected, session.run(list(expected), inputs), strict=True):
        if fault := _difference(actual, expected[name].cpu().numpy()):
            raise RuntimeError(
                f"The ONNX graph differs from the model on a test cloud, so it was not saved: "
                f"{name} {fault}. The model may be random in eval mode, or keep state."
            )


def _difference(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if actual.shape != expected.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    room = 0.0
    if expected.dtype.kind == "f":
        room = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    wrong = ~np.isclose(actual, expected, rtol=0, atol=room, equal_nan=True)
    if not wrong.any():
        return None
    return f"has {wrong.sum()} wrong values, such as {actual[wrong][0]} for {expected[wrong][0]}"
