"""A package that, as many do, writes a file beside itself and builds only where there is a toolkit."""

from pathlib import Path

import torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

Path(__file__).with_name("version.txt").write_text("1.0")
extension = CUDAExtension("row_sums", ["host.cpp", "kernels.cu"], extra_compile_args={"cxx": ["-fopenmp"], "nvcc": []})
setup(
    name="row_sums",
    ext_modules=[extension] if torch.cuda.is_available() and CUDA_HOME else [],
    cmdclass={"build_ext": BuildExtension},
)
