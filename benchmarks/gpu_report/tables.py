"""The report's tables, in its order, each with the words that say what it measured."""

MACHINE = "Machine"
ROOFLINE = "Roofline"
CHECKS = "Checks"
DECODE = "Decode"
PREFILL = "Prefill"
HOST = "Host"
START = "Start-up"
ATTENTION = "Attention alone"
EXPERTS = "Grouped matmul alone"
UNAVAILABLE = "Not available"

NOTES = {
    MACHINE: "",
    ROOFLINE: "What plain XLA reaches here, in reading a large array and in a square matmul. A time's share of the "
    "roofline is the least time that its bytes or its FLOPs need at these rates, divided by that time.",
    CHECKS: "The tests in tests/device. Kernels are compared with XLA's, and tiny random models with transformers on "
    "the CPU. A model fails if a kernel fell back to XLA.",
    DECODE: "Greedy, over the steps in which every stream decodes. `unrolled` and `scanned` say how the layers are "
    "compiled, and `WHILE` lets XLA put the scan's loop in a CUDA graph. transformers runs `generate` on one batch, "
    "with its default attention and no compilation.",
    PREFILL: "One prompt a step, and one token generated from each.",
    HOST: "The median time until each device call returns, which is about a whole step if the call waits for the "
    "device. `replayed` is one of those steps, launched over and over with no engine between the launches. `idle` is "
    "the share of a step that this saves, so it leaves out any gaps inside a call.",
    START: "With only the buckets that are measured. Programs that are in the disk cache are not compiled.",
    ATTENTION: "One layer, in bfloat16. A block size that is blank is the kernel's own choice.",
    EXPERTS: "In bfloat16, with the pairs of token and expert spread at random.",
    UNAVAILABLE: "",
}
