"""What this machine can do: device, precision, matrix library and memory."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import psutil
import torch

from archlab.errors import ArchlabError
from archlab.model.base_config import BaseConfig
from archlab.training.config import TrainingConfig

Config = TypeVar("Config", bound=TrainingConfig)


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise ArchlabError(f"device={name!r}: should be auto, cpu, cuda, cuda:N or mps")
    device = torch.device(name)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise ArchlabError(f"device={name!r} is not available on this machine")
    return device


@cache
def cpu_facts() -> dict[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    name = platform.processor()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return {"cpu_name": name, "avx512_f": wide, "avx512_bf16": wide and torch.cpu._is_avx512_bf16_supported()}


def native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32, so only real instructions count."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    has_instructions = bool(cpu_facts().get("avx512_bf16") or cpu_facts().get("amx_bf16"))
    return device.type == "cpu" and has_instructions and torch.backends.mkldnn.is_available()


@cache
def prefers_onednn() -> bool:
    """torch's default fp32 library, MKL, does not use AVX-512 on AMD processors; oneDNN does."""
    amd = "AMD" in str(cpu_facts().get("cpu_name"))
    return amd and bool(cpu_facts().get("avx512_f")) and torch.backends.mkldnn.is_available()


def describe_machine(device_name: str = "auto") -> dict[str, Any]:
    """This machine as plain data: recorded with a run, and asked of each worker of a cluster."""
    device = pick_device(device_name)
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_facts().get("cpu_name")
    return {
        "device": str(device),
        "processor": processor or platform.machine(),
        "native_bf16": native_bf16(device),
        "fp32_matmul": "onednn" if device.type == "cpu" and prefers_onednn() else "default",
        "threads": torch.get_num_threads(),
    }


def describe_machines(device_name: str = "auto") -> list[dict[str, Any]]:
    """Of every device on which a worker of this machine may land: its GPUs need not be alike."""
    if str(pick_device(device_name)) != "cuda":
        return [describe_machine(device_name)]
    return [
        describe_machine(f"cuda:{index}") | {"device": "cuda"} for index in range(torch.cuda.device_count())
    ]


@contextmanager
def true_fp32(device: torch.device, precision: str) -> Iterator[None]:
    """Under fp32, stop NVIDIA cards from rounding to TF32, as cuDNN does unless it is told not to."""
    with ExitStack() as back:
        if device.type == "cuda" and precision == "fp32":
            cudnn: Any = torch.backends.cudnn
            matmul = torch.backends.cuda.matmul
            for owner, name, off in _tf32_switches(cudnn, cudnn.conv, cudnn.rnn) + _tf32_switches(
                matmul, matmul
            ):
                back.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, off)
        yield


def _tf32_switches(library: Any, *operations: Any) -> list[tuple[Any, str, Any]]:
    """torch has an older and a newer kind, and raises if they disagree. So keep to the user's kind."""
    on = [(x, "fp32_precision", "ieee") for x in operations if x.fp32_precision == "tf32"]
    with suppress(RuntimeError):
        if on and library.allow_tf32:
            return [(library, "allow_tf32", False)]
    return on


def settle(settings: Config, machines: Sequence[dict[str, Any]]) -> Config:
    """Replace each `auto` with the one choice that suits all of `machines`."""
    devices = sorted({machine["device"] for machine in machines})
    if len(devices) > 1:
        raise ArchlabError(f"the workers mix {' and '.join(devices)}; set `device` to one they all have")
    precision = settings.precision
    if precision == "auto":
        precision = "bf16" if all(machine["native_bf16"] for machine in machines) else "fp32"
    return settings.model_copy(update={"device": devices[0], "precision": precision})


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(min(count, max(before, psutil.cpu_count() or 1)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse a step's buffers instead of returning them and faulting them in again.

    This lasts for the process, changes no result, and holds at most 256 MiB that is not in use.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def memory_needed(config: BaseConfig, vocab_size: int, tokens: int = 0) -> int:
    """A lower bound in bytes: of the weights alone, or of training on `tokens` at a time."""
    d = config.d_model
    tables = vocab_size * (2 - config.tie_embeddings) + config.max_seq_len * (config.positions == "learned")
    weights = config.block_weights() + tables * d
    # A table of rotations passes through float64 as it is made, at four times its own size.
    rotations = 4 * config.max_seq_len * config.head_dim * (config.positions == "rotary")
    # Training keeps a gradient, a moment, and a second moment or an update, beside each weight.
    return 4 * (weights * (4 if tokens else 1) + rotations) + 2 * tokens * config.n_layers * (
        12 * d + 2 * config.ff_width * (config.feed_forward == "mlp")
    )


def memory_available(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([int(psutil.virtual_memory().available), *memory_limits()])


_SHRINK = "lower d_model, n_layers, max_seq_len or batch_size (grad_accum keeps the effective batch)"


@contextmanager
def within_memory(needed: int, device: torch.device) -> Iterator[None]:
    """Refuse at once what cannot fit, and explain it if something that might have fitted does not."""
    if needed > (available := memory_available(device)):
        least = min(needed, 2**64)  # a larger number may not fit in a float, or in a line
        raise ArchlabError(
            f"this model needs at least {least / 2**30:,.1f} GiB of memory and {device} has "
            f"{available / 2**30:,.1f} GiB; {_SHRINK}"
        )
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise ArchlabError(f"ran out of memory on {device}; {_SHRINK}") from None
        raise


def is_out_of_memory(error: BaseException) -> bool:
    said = re.search("out of memory|allocate memory|not enough memory|bad_alloc", str(error))
    return isinstance(error, MemoryError) or bool(said)


# For each version of Linux's control groups: how /proc names it, where it is mounted, and its limit's file.
_GROUPS = (("", "sys/fs/cgroup", "memory.max"), ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes"))


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes. All of them hold at once."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    groups = {name: line.split(":", 2)[2] for line in lines for name in line.split(":")[1].split(",")}
    for name, mount, file in _GROUPS:
        own = PurePosixPath(groups.get(name, "").lstrip("/"))
        for group in (own, *own.parents):  # Slurm limits the job, a few levels above each of its tasks
            with suppress(OSError, ValueError):
                yield int((root / mount / group / file).read_text())
    for names in (["SLURM_MEM_PER_NODE"], ["SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"]):
        with suppress(KeyError, ValueError):
            if mib := math.prod(int(os.environ[name]) for name in names):  # 0 asks for the whole node
                yield mib << 20
