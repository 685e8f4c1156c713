"""Puts the CPU kernels that `make wheel` has built into the wheel, which then fits only this kind of machine."""

import os
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrebuiltKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["force_include"][os.environ["PREBUILT_UNITS"]] = "intarsia/ops/cpu/prebuilt_units"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
