"""Building `kernels.c` for this processor, once, and calling it. With no compiler, torch's forms serve."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from archlab.errors import ArchlabError
from archlab.files import file_hash, json_hash, write_atomically
from archlab.training.hardware import cpu_facts

LANES = 8  # floats in a vector, of which every width and length must be a multiple
_SOURCE = Path(__file__).with_name("kernels.c")
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")


class Heads(ctypes.Structure):
    """A tensor [B, H, T, Dh] that may be a view, by its first three strides."""

    _fields_ = (("at", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))

    def __init__(self, x: Tensor) -> None:
        self.tensor = x if x.stride(-1) == 1 else x.contiguous()
        super().__init__(self.tensor.data_ptr(), self.tensor.stride()[:3])


@cache
def library() -> ctypes.CDLL | None:
    """A home folder may serve several machines, so the file's name depends on the processor.

    It ends in the file's own hash, since loading a damaged library would kill the process.
    """
    try:
        command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS]
        folder = platformdirs.user_cache_path("archlab")
        name = json_hash([_SOURCE.read_text("utf-8"), command, cpu_facts()])[:16]
        path = next((x for x in folder.glob(f"{name}-*.so") if x.stem == f"{name}-{file_hash(x)}"), None)
        if path is None:
            with tempfile.TemporaryDirectory() as scratch:
                built = Path(scratch, "kernels.so")
                subprocess.run([*command, _SOURCE, "-o", built], check=True, capture_output=True)
                write_atomically(path := folder / f"{name}-{file_hash(built)}.so", built.read_bytes())
        return ctypes.CDLL(str(path))
    except (OSError, ValueError, subprocess.SubprocessError, ArchlabError):
        return None


def suit(*tensors: Tensor) -> bool:
    """Whether there are kernels, and these are fp32 tensors on the CPU whose rows are whole vectors."""
    fit = (x.is_cpu and x.dtype == torch.float32 and x.numel() and x.shape[-1] % LANES == 0 for x in tensors)
    return all(fit) and library() is not None


def call(kernel: str, *given: Any) -> None:
    """A bare tensor must be contiguous. Every kernel takes the number of threads first."""
    getattr(library(), kernel)(*map(_for_c, (torch.get_num_threads(), *given)))


def _for_c(value: Any) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_float(value)
    return ctypes.c_int64(value) if isinstance(value, int) else value
