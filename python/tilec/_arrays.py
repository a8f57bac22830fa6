"""How to read, and how to make, the arrays of each library. None is imported before it is met."""

import functools
import numbers
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tilec import _core
from tilec._symbols import ELEMENT_TYPES, element_name

Shape = tuple[int, ...]
_NUMPY_CORES = {"1": "numpy.core", "2": "numpy._core"}  # by major version
# Before DLPack 1.0 a capsule could not say that it is read-only, as JAX's and TensorFlow's are.
_MUTABLE_LIBRARIES = {"dpctl", "dpnp", "mxnet", "paddle", "tvm", "tvm_ffi", "warp"}


def _number(value: Any) -> object:
    """A Python number or the name of a type; None if it is neither, nor an array with no axes."""
    if name := element_name(value):
        return name
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, numbers.Integral):
        return value if isinstance(value, bool) else int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _numpy_number(value: Any) -> object:
    _check_byte_order(value)
    return _number(value)


def _export(value: Any) -> object:
    """A DLPack capsule, or a buffer and its true type."""
    if isinstance(value, type) or not hasattr(value, "__dlpack__"):
        raise TypeError(f"a {type(value).__name__} is not an array, a number or an element type")
    try:
        return value.__dlpack__(max_version=(1, 0))
    except TypeError:  # a library from before DLPack 1.0
        return value.__dlpack__()


def _check_byte_order(value: Any) -> None:
    """NumPy minds the order of its own types, but not of those that ml_dtypes adds."""
    if not value.dtype.isnative and value.dtype.name == "bfloat16":
        raise TypeError("its bytes are not in this machine's order")


def _export_numpy(value: Any) -> object:
    element = element_name(value.dtype)
    if not element:
        raise TypeError(f"the tile language lacks its element type, {value.dtype}")
    _check_byte_order(value)
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.generic):  # a write to this copy would be lost
        value = numpy.broadcast_to(value, ())
    return value.view(f"u{value.itemsize}"), element


def _refuse_mask(_: object) -> object:
    raise TypeError("a kernel would ignore its mask; pass its .filled(value), or its .data")


@functools.cache
def _numpy_maker(element: str) -> tuple[Any, Any]:
    import numpy

    return numpy, ELEMENT_TYPES[element].dtype


def _make_in_numpy(_: object, shape: Shape, element: str, clear: bool) -> object:
    numpy, dtype = _numpy_maker(element)
    return (numpy.zeros if clear else numpy.empty)(shape, dtype)


def _make(model: Any, shape: Shape, element: str, clear: bool) -> object:
    """In the model's own library if that follows the array API standard, and else in NumPy."""
    if hasattr(model, "__array_namespace__"):
        library = model.__array_namespace__()
        dtype = getattr(library, ELEMENT_TYPES[element].long_name)
        return library.zeros(shape, dtype=dtype, device=model.device)
    if hasattr(model, "__dlpack_device__") and model.__dlpack_device__()[0] != 1:
        raise TypeError(f"there is no standard way to make a {type(model).__name__}; pass one")
    return _make_in_numpy(model, shape, element, clear)


class Library(NamedTuple):
    """What the extension needs for one type of argument. It reads the fields by position."""

    number: Callable[[Any], object] = _number  # for a place that is not a tensor's
    exchange: object = None  # DLPack's C exchange API, the first choice
    numpy_api: object = None  # NumPy's C API, in the versions that extension/numpy.h describes
    buffer: bool = False  # whether to try the buffer protocol next
    export: Callable[[Any], object] = _export  # the last resort
    mutable: bool = False  # whether its arrays may be written without saying so
    hooks: object = None  # PyTorch's _autograd.Hooks
    stream: Callable[[int], int] | None = None  # a device's current stream, without `exchange`
    team: object = None  # its OpenMP threads
    make: Callable[[Any, Shape, str, bool], object] = _make  # an output, cleared or not


@functools.cache
def _torch_library(torch: Any) -> Library:
    from tilec._autograd import Hooks, plain_keys

    with torch.inference_mode(False):
        path, sample = os.fsencode(torch._C.__file__), torch.empty(0, device="cpu")
    codes = tuple((name, f"aoti_torch_dtype_{t.long_name}") for name, t in ELEMENT_TYPES.items())
    _core.find_pytorch(
        path, sample, type(sample).__basicsize__, sample._cdata, codes, plain_keys(sample)
    )
    team = _core.find_team(path, torch.get_num_threads)
    if team:
        os.register_at_fork(after_in_child=functools.partial(_core.abandon_team, team))
    dtypes = {name: getattr(torch, t.long_name, None) for name, t in ELEMENT_TYPES.items()}

    def make(model: Any, shape: Shape, element: str, clear: bool) -> object:
        return (torch.zeros if clear else torch.empty)(
            shape, dtype=dtypes[element], device=model.device
        )

    return Library(
        exchange=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        export=torch.utils.dlpack.to_dlpack,
        mutable=True,
        hooks=Hooks(),
        stream=getattr(torch._C, "_cuda_getCurrentRawStream", None),
        team=team,
        make=make,
    )


def _cupy_library(cupy: Any) -> Library:
    def make(model: Any, shape: Shape, element: str, clear: bool) -> object:
        with model.device:
            return (cupy.zeros if clear else cupy.empty)(shape, ELEMENT_TYPES[element].dtype)

    return Library(
        export=lambda array: array.__dlpack__(stream=-1),
        mutable=True,
        stream=lambda device: cupy.cuda.get_current_stream(device).ptr,
        make=make,
    )


def _library_of(kind: type) -> Library:
    numpy, torch, cupy = (sys.modules.get(name) for name in ("numpy", "torch", "cupy"))
    if numpy and issubclass(kind, numpy.ndarray | numpy.generic):
        if hasattr(kind, "mask"):
            return Library(_refuse_mask, export=_refuse_mask)
        is_array = issubclass(kind, numpy.ndarray)
        core = _NUMPY_CORES.get(numpy.__version__.partition(".")[0]) if is_array else None
        return Library(
            _numpy_number,
            numpy_api=sys.modules[f"{core}._multiarray_umath"]._ARRAY_API if core else None,
            buffer=is_array,
            export=_export_numpy,
            make=_make_in_numpy,
        )
    if torch and issubclass(kind, torch.Tensor):
        return _torch_library(torch)
    if cupy and issubclass(kind, cupy.ndarray):
        return _cupy_library(cupy)
    exchange = getattr(kind, "__dlpack_c_exchange_api__", None)
    mutable = any(base.__module__.partition(".")[0] in _MUTABLE_LIBRARIES for base in kind.__mro__)
    return Library(exchange=exchange, buffer=not hasattr(kind, "__dlpack__"), mutable=mutable)


class _Libraries(dict[type, Library]):
    def __missing__(self, kind: type) -> Library:
        return self.setdefault(kind, _library_of(kind))


LIBRARIES = _Libraries()
