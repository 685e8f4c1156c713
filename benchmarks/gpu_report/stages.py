"""The stages, with the most valuable first."""

from typing import NamedTuple

# For all stages together. It leaves a margin under ten minutes.
DEFAULT_SECONDS = 570


class Stage(NamedTuple):
    name: str
    function: str  # as MODULE:NAME, since only the stage's own process may import it
    seconds: int  # its time limit, if that of the whole run is the default
    shares_device: bool = False  # True if it times nothing, and so may run beside its like
    xla_flags: str = ""


# It runs first in every run, and the others need its roofline.
MACHINE = Stage("machine", ".machine:describe", 90)
STAGES = (
    Stage("kernels", ".device_tests:check_kernels", 160, shares_device=True),
    Stage("models", ".device_tests:check_models", 160, shares_device=True),
    Stage("unrolled", ".serving:time_unrolled", 200),
    Stage("transformers", ".peer:time_transformers", 90),
    Stage("scanned", ".serving:time_scanned", 90),
    Stage("lora", ".serving:time_lora", 130),
    Stage("kernel-speed", ".kernel_speed:time_kernels", 100),
    Stage("while", ".serving:time_scanned_in_graph", 90, xla_flags="--xla_gpu_enable_command_buffer=+WHILE"),
)
