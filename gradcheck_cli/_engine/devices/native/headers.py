"""What every checked source is compiled against: torch's headers with a few changes, precompiled."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from . import cache
from .compiler import CXX_FLAGS, SYSTEM_INCLUDES, TORCH, Compiler, Failed, own_files
from .errors import Beyond

CUDA_VERSION = torch.version.cuda or "12.8"  # packages compare the toolkit's with torch's
PRELUDE = "prelude.h"
WHOLE_TORCH = "GRADCHECK_WHOLE_TORCH"  # a macro that makes torch/extension.h and its like what they really are

_TYPED_POINTERS = """
template <class T> GRADCHECK_INLINE const T* const_data_ptr() const { return gradcheck::typed_pointer_of<T>(*this); }
template <class T> GRADCHECK_INLINE T* mutable_data_ptr() const { return gradcheck::typed_pointer_of<T>(*this); }
template <class T> GRADCHECK_INLINE T* data_ptr() const { return gradcheck::typed_pointer_of<T>(*this); }"""
_DECLARATIONS = """
namespace at { class TensorBase; }
namespace gradcheck { template <class T> GRADCHECK_INLINE T* typed_pointer_of(const at::TensorBase&); }"""
_FLOAT = r"\n +inline C10_HOST_DEVICE operator float\(\) const;"

# A simulated tensor is on the device PrivateUse1. These make it pass for a CUDA one, and send its pointer to us.
PATCHES = {
    "c10/core/Device.h": [(r"return type_ == DeviceType::CUDA;", "return type_ == DeviceType::PrivateUse1;")],
    "ATen/core/DeprecatedTypeProperties.h": [(r"== kCUDA;", "== c10::kPrivateUse1;")],
    "ATen/core/TensorBase.h": [
        (r"#pragma once", rf"\g<0>{_DECLARATIONS}"),
        (r"impl_->is_cuda\(\)", "impl_->is_privateuseone()"),
        (r"return (this->unsafeGetTensorImpl\(\)->data\(\));", r"return gradcheck::pointer_of(this) ?: \1;"),
        (r"return (this->unsafeGetTensorImpl\(\)->mutable_data\(\));", r"return gradcheck::pointer_of(this) ?: \1;"),
        (
            r"(?s)  template <typename T[^\n]*\n  const T\* const_data_ptr\(\) const;.*?T\* data_ptr\(\) const;",
            _TYPED_POINTERS,
        ),
    ],
    "torch/headeronly/util/Half.h": [(_FLOAT, r"\g<0> inline Half(const __half&); inline operator __half() const;")],
    "torch/headeronly/util/BFloat16.h": [
        (_FLOAT, r"\g<0> inline BFloat16(const __nv_bfloat16&); explicit inline operator __nv_bfloat16() const;")
    ],
}

# The headers whose content is in the prelude or in device.h.
_IN_THE_PRELUDE = """
cuda.h cuda_runtime.h cuda_runtime_api.h cuda_profiler_api.h device_launch_parameters.h device_functions.h
device_atomic_functions.h driver_types.h builtin_types.h vector_types.h vector_functions.h math_constants.h
math_functions.h ATen/cuda/ATenCUDAGeneral.h ATen/cuda/Atomic.cuh ATen/cuda/CUDAEvent.h ATen/cuda/CUDAUtils.h
ATen/cuda/Exceptions.h ATen/native/cuda/KernelUtils.cuh c10/cuda/CUDAException.h c10/cuda/CUDAFunctions.h
c10/cuda/CUDAGuard.h c10/cuda/CUDAMacros.h c10/cuda/CUDAStream.h THC/THCAtomics.cuh
"""
_CUB = """
config.cuh util_ptx.cuh util_type.cuh thread/thread_operators.cuh block/block_load.cuh block/block_store.cuh
block/block_reduce.cuh block/block_scan.cuh warp/warp_reduce.cuh warp/warp_scan.cuh device/device_radix_sort.cuh
device/device_reduce.cuh device/device_scan.cuh device/device_select.cuh
"""
_FRONT_ENDS = ("extension.h", "torch.h", "all.h", "script.h", "python.h", "serialize/tensor.h")
_HALVES = "using half = __half; using half2 = __half2;"
STAND_INS = {
    **dict.fromkeys(_IN_THE_PRELUDE.split(), ""),
    **{f"cub/{name}": "#include <cub/cub.cuh>" for name in _CUB.split()},
    **{f"cooperative_groups/{name}.h": "#include <cooperative_groups.h>" for name in ("reduce", "scan")},
    **{f"torch/{name}": f"#ifdef {WHOLE_TORCH}\n#include_next <torch/{name}>\n#endif" for name in _FRONT_ENDS},
    **dict.fromkeys(("ATen/cuda/CUDAContext.h", "ATen/cuda/CUDAContextLight.h"), f"{_HALVES}\n#include <cublas_v2.h>"),
    "ATen/cuda/CUDAApplyUtils.cuh": "#include <ATen/cuda/detail/IndexUtils.cuh>",
    "THC/THC.h": "#include <TH/TH.h>",
    "THC/THCDeviceUtils.cuh": "#include <ATen/cuda/DeviceUtils.cuh>\n#include <TH/TH.h>",
    "thrust/pair.h": "#include <thrust/tuple.h>",
    "cuda_fp16.h": _HALVES,
    "cuda_bf16.h": "using nv_bfloat16 = __nv_bfloat16; using nv_bfloat162 = __nv_bfloat162;",
}


def folder_for(compiler: Compiler, target: Sequence[str]) -> Path:
    """Return the entry of the headers for some `-m` flags, without making it."""
    return cache.path_of("headers", compiler.identity, own_files("include/gradcheck/*.h"), PATCHES, tuple(target))


def flags(folder: Path, target: Sequence[str]) -> list[str]:
    stand_ins = cache.entry(cache.path_of("stand-ins", STAND_INS), lambda entry: _write(entry, STAND_INS))
    return [*CXX_FLAGS, *target, f"-isystem{folder}", f"-isystem{stand_ins}", *SYSTEM_INCLUDES]


def prepare(compiler: Compiler, target: Sequence[str]) -> Path:
    """Return the folder of the headers, which are precompiled first if need be."""

    def make(folder: Path) -> None:
        _write(folder, {name: _patched(name, patches) for name, patches in PATCHES.items()})
        major, minor = map(int, CUDA_VERSION.split(".")[:2])
        _write(folder, {PRELUDE: f"#define CUDA_VERSION {major * 1000 + minor * 10}\n#include <gradcheck/prelude.h>"})
        try:
            compiler.run(*flags(folder, target), "-x", "c++-header", folder / PRELUDE, "-o", folder / f"{PRELUDE}.gch")
        except Failed as failed:
            error = next((line for line in str(failed).splitlines() if "error" in line), str(failed))
            raise Beyond(f"the headers of torch {torch.__version__} cannot be built with checks: {error}") from None

    return cache.entry(folder_for(compiler, target), make)


def _write(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n", encoding="utf-8")


def _patched(name: str, patches: list[tuple[str, str]]) -> str:
    file = TORCH / "include" / name
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    for old, new in patches:
        text, count = re.subn(old, new, text)
        if count != 1:
            raise Beyond(f"extensions cannot be built with checks for torch {torch.__version__}, whose {name} differs")
    return text
