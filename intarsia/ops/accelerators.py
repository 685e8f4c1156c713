"""Finds this machine's accelerators from its device files, without loading a driver or a plugin."""

import re
from pathlib import Path

_ROOT = Path("/")
_GOOGLE_PCI_VENDOR = "0x1ae0"


def attached_platform() -> str | None:
    """Returns "gpu" or "tpu", as JAX names them, or None if the machine has neither."""
    if _has_gpu():
        return "gpu"
    if _count_tpus():
        return "tpu"
    return None


def attached_count() -> int:
    """Counts the GPUs, or else the TPU chips. WSL 2 shows one file, however many GPUs it has."""
    return len(list(_ROOT.glob("dev/nvidia[0-9]*"))) or int(_has_gpu()) or _count_tpus()


def gpu_driver() -> str | None:
    """Returns the version of NVIDIA's driver, such as "580.65.06"."""
    path = _ROOT / "proc/driver/nvidia/version"
    if not path.exists():
        return None
    version = re.search(r"\d+(\.\d+)+", path.read_text())
    return version[0] if version else None


def _has_gpu() -> bool:
    # WSL 2 has /dev/dxg for a GPU of any make, but it has libcuda only for NVIDIA's.
    has_wsl_gpu = (_ROOT / "dev/dxg").exists() and (_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
    return has_wsl_gpu or any(_ROOT.glob("dev/nvidia[0-9]*"))


def _count_tpus() -> int:
    count = len(list(_ROOT.glob("dev/accel[0-9]*")))  # TPUs up to v4 have these files.
    # Later chips are VFIO groups. So is any device that is passed through to a virtual machine, so check the vendor.
    for group in _ROOT.glob("dev/vfio/[0-9]*"):
        vendors = _ROOT.glob(f"sys/kernel/iommu_groups/{group.name}/devices/*/vendor")
        count += any(vendor.read_text().strip() == _GOOGLE_PCI_VENDOR for vendor in vendors)
    return count
