"""The base of networks, ResNet's two blocks, and squeeze-and-excitation."""

from torch import nn

from .convolution import MinkowskiConvolution
from .norms import MinkowskiBatchNorm
from .pointwise import NONLINEARITIES, MinkowskiLinear
from .pooling import MinkowskiBroadcastMultiplication, MinkowskiGlobalPooling
from .tensors import SparseTensor

_Settings = tuple[int, int, int, int, int]  # Channels in and out, size, stride and dilation.


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class _Residual(nn.Module):
    """Children `conv1`, `norm1`, `conv2` and so on, then `relu` and `downsample`."""

    _depth: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        for number, settings in enumerate(self._layers(inplanes, planes, stride, dilation), 1):
            self.add_module(f"conv{number}", MinkowskiConvolution(*settings, dimension=dimension))
            self.add_module(f"norm{number}", MinkowskiBatchNorm(settings[1], momentum=bn_momentum))
        self.relu = NONLINEARITIES["MinkowskiReLU"](inplace=True)
        self.downsample = downsample

    def _layers(self, inputs: int, width: int, stride: int, dilation: int) -> list[_Settings]:
        raise NotImplementedError

    def forward(self, x: SparseTensor) -> SparseTensor:
        out = x
        for number in range(1, self._depth + 1):
            out = getattr(self, f"conv{number}")(self.relu(out) if number > 1 else out)
            out = getattr(self, f"norm{number}")(out)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class BasicBlock(_Residual):
    expansion = 1
    _depth = 2

    def _layers(self, inputs: int, width: int, stride: int, dilation: int) -> list[_Settings]:
        return [(inputs, width, 3, stride, dilation), (width, width, 3, 1, dilation)]


class Bottleneck(_Residual):
    expansion = 4
    _depth = 3

    def _layers(self, inputs: int, width: int, stride: int, dilation: int) -> list[_Settings]:
        return [
            (inputs, width, 1, 1, 1),
            (width, width, 3, stride, dilation),
            (width, width * self.expansion, 1, 1, 1),
        ]


class SELayer(nn.Module):
    """Scales each channel by a gate that the child `fc` computes from the sample's mean."""

    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        hidden = channel // reduction
        squeeze = MinkowskiLinear(channel, hidden), NONLINEARITIES["MinkowskiReLU"]()
        excite = MinkowskiLinear(hidden, channel), NONLINEARITIES["MinkowskiSigmoid"]()
        self.fc = nn.Sequential(*squeeze, *excite)
        self.pooling = MinkowskiGlobalPooling()
        self.broadcast_mul = MinkowskiBroadcastMultiplication()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))
