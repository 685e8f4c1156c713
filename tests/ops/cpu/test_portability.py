"""The one C++ source with other toolchains: NEON under emulation, and clang with sanitizers."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from intarsia.ops.cpu.compiler import FLAGS, FOLDER

pytestmark = pytest.mark.install
TOOLCHAINS = {
    # The build with dot products has all of plain NEON's code too, except its int8 panels, which x86 shares.
    "NEON": (["aarch64-linux-gnu-g++", "-static", "-march=armv8.2-a+dotprod"], ["qemu-aarch64"]),
    "clang": (["clang++", "-march=native", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], []),
}


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_kernels_match_plain_loops(name, tmp_path):
    (compiler, *flags), emulator = TOOLCHAINS[name]
    if missing := [tool for tool in (compiler, *emulator) if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    source, program = Path(__file__).with_name("kernel_check.cc"), tmp_path / "check"
    subprocess.run([compiler, *FLAGS, *flags, "-I", FOLDER, source, "-o", program], check=True)
    for arguments in ([], ["without AMX"]) if name == "clang" else ([],):
        errors = np.array(subprocess.check_output([*emulator, program, *arguments]).split(), float)
        assert len(errors) == 55
        assert errors.max() < 2e-5
