"""The parts of OpenPCDet that its build writes or that need CUDA. The rest is the user's own."""

from .._importer import Modules, named, unavailable, under
from . import boxes, checkout

_POINTNET = (
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "group_points_wrapper",
    "group_points_grad_wrapper",
    "three_nn_wrapper",
    "three_interpolate_wrapper",
    "three_interpolate_grad_wrapper",
)
_UNAVAILABLE = {
    "ops.bev_pool.bev_pool_ext": ("bev_pool_forward", "bev_pool_backward"),
    "ops.ingroup_inds.ingroup_inds_cuda": ("forward",),
    "ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": (
        *_POINTNET,
        "gather_points_wrapper",
        "gather_points_grad_wrapper",
    ),
    "ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": (
        *_POINTNET,
        "query_stacked_local_neighbor_idxs_wrapper_stack",
        "query_three_nn_by_stacked_local_idxs_wrapper_stack",
        "stack_farthest_point_sampling_wrapper",
        "vector_pool_wrapper",
        "vector_pool_grad_wrapper",
        "voxel_query_wrapper",
    ),
    "ops.roiaware_pool3d.roiaware_pool3d_cuda": ("forward", "backward"),
    "ops.roipoint_pool3d.roipoint_pool3d_cuda": ("forward",),
}


def modules() -> Modules:
    checkout.add_to_path()
    tables = {name: unavailable(f"pcdet.{name}", *each) for name, each in _UNAVAILABLE.items()}
    tables["ops.roiaware_pool3d.roiaware_pool3d_cuda"] |= named(
        boxes.points_in_boxes_cpu, boxes.points_in_boxes_gpu
    )
    tables["ops.iou3d_nms.iou3d_nms_cuda"] = boxes.IOU3D_NMS
    # These two are Python, but compile Numba's CUDA kernels as they are imported.
    for name in ("kitti.kitti_object_eval_python.rotate_iou", "once.once_eval.iou_utils"):
        tables[f"datasets.{name}"] = named(boxes.rotate_iou_gpu_eval)
    tables["version"] = {"__version__": "0.6.0+sparse3d"}
    return under("pcdet", tables)
