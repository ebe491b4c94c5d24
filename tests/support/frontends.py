"""One face for both frameworks, so that a test is written once. Values go in and out as NumPy."""

import importlib
import importlib.util
import os
import sys

import numpy as np
import pytest

# Where the PyTorch front end's tensors live. With "mps", MLX runs on the Mac's GPU too.
DEVICE = os.environ.get("SPARSE3D_TEST_DEVICE") or "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = DEVICE.startswith("cuda")  # One that runs Triton's kernels.
ON_METAL = DEVICE == "mps"
HAS_FLOAT64 = not ON_METAL
os.environ["MLX_ENABLE_TF32"] = "0"  # Or an M5 would multiply float32 in reduced precision.

# For a test of both frameworks at once: no one fast backend suits a GPU tensor and MLX.
backends_for_both = pytest.mark.parametrize(
    "backend", ["portable", "cpu" if DEVICE == "cpu" else "auto"], indirect=True
)

EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 1e-6, "float64": 1e-14}


class FrontEnd:
    """`fe.SparseConv3d` and `fe.sparse_cat` give the front end's name for them."""

    def require_float64(self):
        if not HAS_FLOAT64:
            pytest.skip("Apple GPUs have no float64")

    def array(self, values, dtype=None):
        """Cast on the host, since the device may lack the dtype that the values come in."""
        values = np.array(values)
        if (dtype or values.dtype.name) == "float64":
            self.require_float64()
        return self._array(values, dtype and getattr(self.xp, dtype))

    def sparse(self, feats, coords, *args, dtype="float32", **kwargs):
        feats = np.asarray(feats, np.float64)
        feats = self.array(feats[:, None] if feats.ndim == 1 else feats, dtype)
        coords = np.asarray(coords, np.int32)
        coords = self.array(coords if coords.ndim == 2 else coords.reshape(-1, 4))
        return self.SparseTensor(feats, coords, *args, **kwargs)

    def list(self, value):
        """The flat values of an array, or of a tensor's features."""
        return self.numpy(getattr(value, "feats", value)).reshape(-1).tolist()

    def dtype_name(self, array):
        return str(array.dtype).rpartition(".")[2]

    def ones_layer(self, kind, kernel_size, bias=None, **kwargs):
        """A one-channel convolution layer with all-ones weights."""
        layer = getattr(self, kind)(1, 1, kernel_size, bias=bias is not None, **kwargs)
        state = {"weight": np.ones(layer.weight.shape, np.float32)}
        return self.load(layer, state if bias is None else state | {"bias": np.float32([bias])})


class PlacedLayer:
    """Stands for a module class, and puts its instances on a device."""

    def __init__(self, kind, device):
        self.__wrapped__, self.device = kind, device

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs).to(self.device)

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, instance):
        return isinstance(instance, self.__wrapped__)


class Torch(FrontEnd):
    name = "torch"

    def __init__(self, device="cpu"):
        self.device = device
        self.xp = importlib.import_module("torch")
        self.api = importlib.import_module("sparse3d")

    def __getattr__(self, name):
        value = getattr(self.api, name)
        base = self.xp.nn.Module
        is_module = isinstance(value, type) and issubclass(value, base)
        is_layer = is_module and value.forward is not base.forward  # Not a class to derive from.
        return PlacedLayer(value, self.device) if is_layer and self.device != "cpu" else value

    def _array(self, values, dtype):
        return self.xp.from_numpy(values).to(dtype=dtype).to(self.device)

    def numpy(self, array):
        array = array.detach().cpu()
        return (array.double() if array.is_floating_point() else array).numpy().copy()

    def vjp(self, function, arrays, cotangent=None):
        """The function's value, and the gradients of its sum weighted by `cotangent`."""
        leaves = [array.detach().requires_grad_() for array in arrays]
        out = function(*leaves)
        grad = self.xp.ones_like(out) if cotangent is None else cotangent
        return out.detach(), list(self.xp.autograd.grad(out, leaves, grad))

    def state(self, module):
        return {key: self.numpy(value) for key, value in module.state_dict().items()}

    def load(self, module, state):
        module.load_state_dict({k: self.xp.from_numpy(np.array(v)) for k, v in state.items()})
        return module

    def parameter_grads(self, module, loss):
        module.zero_grad()
        loss().backward()
        return {key: self.numpy(value.grad) for key, value in module.named_parameters()}


class Mlx(FrontEnd):
    name = "mlx"

    def __init__(self):
        self.xp = importlib.import_module("mlx.core")
        self.nn = importlib.import_module("mlx.nn")
        self.flatten = importlib.import_module("mlx.utils").tree_flatten
        self.api = importlib.import_module("sparse3d_mlx")

    def __getattr__(self, name):
        return getattr(self.api, mlx_name(name))

    def _array(self, values, dtype):
        array = self.xp.array(values, self.xp.float64 if values.dtype == np.float64 else None)
        if dtype is None:
            return array
        array = array.astype(dtype, stream=self.xp.cpu)
        self.xp.eval(array)
        return array

    def numpy(self, array):
        self.xp.eval(array)
        values = np.array(
            array.astype(self.xp.float32) if array.dtype == self.xp.bfloat16 else array
        )
        return values.astype(np.float64) if values.dtype.kind == "f" else values

    def vjp(self, function, arrays, cotangent=None):
        if cotangent is None:
            cotangent = self.xp.ones_like(function(*arrays))
        (out,), grads = self.xp.vjp(function, list(arrays), [cotangent])
        return out, grads

    def state(self, module):
        return {key: self.numpy(value) for key, value in self.flatten(module.parameters())}

    def load(self, module, state):
        dtypes = {key: value.dtype for key, value in self.flatten(module.parameters())}
        return module.load_weights(
            [(k, self._array(np.array(v), dtypes[k])) for k, v in state.items()]
        )

    def parameter_grads(self, module, loss):
        _, grads = self.nn.value_and_grad(module, loss)()
        return {key: self.numpy(value) for key, value in self.flatten(grads)}


def mlx_name(name):
    if name in ("BackendWarning", "use_backend", "__version__"):
        return name
    return f"Mlx{name}" if name[0].isupper() else f"mlx_{name}"


FRONT_ENDS = {"torch": Torch, "mlx": Mlx}
INSTALLED = [name for name in FRONT_ENDS if importlib.util.find_spec(name)]
if sys.platform == "darwin" and "mlx" in INSTALLED and not ON_METAL:  # Its default is the GPU.
    import mlx.core

    mlx.core.set_default_device(mlx.core.cpu)


def front_end(name, device="cpu"):
    if name not in INSTALLED:
        pytest.skip(f"{name} is not installed")
    return FRONT_ENDS[name](device) if name == "torch" else FRONT_ENDS[name]()
