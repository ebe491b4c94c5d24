"""CenterPoint's copy of OpenPCDet's box extension. The rest of `det3d` is the user's own."""

from .._importer import Modules
from .._pcdet import boxes


def modules() -> Modules:
    return {"det3d.ops.iou3d_nms.iou3d_nms_cuda": boxes.IOU3D_NMS}
