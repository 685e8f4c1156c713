"""The stages, in the order of what we most need to learn."""

from typing import NamedTuple

# For all stages together. It leaves a margin under ten minutes.
DEFAULT_SECONDS = 570


class Stage(NamedTuple):
    name: str
    function: str  # as MODULE:NAME, since only the stage's own process may import it
    seconds: int  # its time limit in a default run
    shares_device: bool = False  # True if it times nothing, and so may run beside its like
    sets_own_limit: bool = False  # True if the engine limits its memory, by gpu_memory_utilization
    has_empty_cache: bool = False  # True if it must find no compiled program on disk
    xla_flags: str = ""


# It runs first in every run, since the others need its plan and its roofline. It alone may overrun its seconds.
MACHINE = Stage("machine", ".machine:describe", 80)
STAGES = (
    # Does a default start work, and are the numbers right?
    Stage("start", ".first_start:start_with_defaults", 260, sets_own_limit=True, has_empty_cache=True),
    Stage("models", ".device_tests:check_models", 220, shares_device=True),
    # Are the kernels right?
    Stage("kernels", ".device_tests:check_kernels", 220, shares_device=True),
    Stage("large-arrays", ".device_tests:check_large_arrays", 220, shares_device=True),
    # Is the reserve for temporaries enough?
    Stage("reserve", ".reserve:compare_with_compiled", 220, shares_device=True),
    Stage("experts", ".serving:time_experts", 220, sets_own_limit=True),
    # How fast is it?
    Stage("transformers", ".peer:time_transformers", 90),
    Stage("kernel-speed", ".kernel_speed:time_kernels", 100),
    Stage("scanned", ".serving:time_scanned", 90, sets_own_limit=True),
    Stage("unrolled", ".serving:time_unrolled", 200, sets_own_limit=True),
    Stage("speculation", ".serving:time_speculation", 130, sets_own_limit=True),
    Stage("lora", ".serving:time_lora", 130, sets_own_limit=True),
    Stage(
        "while",
        ".serving:time_scanned_in_graph",
        90,
        sets_own_limit=True,
        xla_flags="--xla_gpu_enable_command_buffer=+WHILE",
    ),
)
