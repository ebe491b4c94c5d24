"""The switch that gives all new tensors one global coordinate manager."""

from .manager import CoordinateManager
from .options import MinkowskiAlgorithm, SparseTensorOperationMode


class _Sharing:
    mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    _Sharing.mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _Sharing.mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _Sharing.manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    _Sharing.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    _Sharing.manager = None


def default_manager(D: int, algorithm: MinkowskiAlgorithm | None) -> CoordinateManager:
    """The manager of a tensor that is given none."""
    if _Sharing.mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(D, minkowski_algorithm=algorithm)
    _Sharing.manager = _Sharing.manager or CoordinateManager(D, minkowski_algorithm=algorithm)
    return _Sharing.manager
