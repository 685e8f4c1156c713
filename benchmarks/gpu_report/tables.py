"""The report's tables, in its order, each with the words that say what it measured."""

MACHINE = "Machine"
START = "Start-up"
CHECKS = "Checks"
RESERVE = "Reserve for temporaries"
MEMORY = "Memory"
ROOFLINE = "Roofline"
DECODE = "Decode"
SPECULATION = "Speculation"
PREFILL = "Prefill"
HOST = "Host"
ATTENTION = "Attention alone"
EXPERTS = "Grouped matmul alone"
QUANTIZED = "Quantized layer alone"
RECURRENCE = "Recurrence alone"
UNAVAILABLE = "Not available"

# Stages save these too, and the report shows them in other ways.
BANNER = "Banner"
PEAKS = "Peaks"

NOTES = {
    MACHINE: "",
    START: "`default` is a first start: every bucket is compiled, with an empty compile cache. The others compile only "
    "the buckets that are measured, unless those are on disk. Random weights are made on the device, so no time goes "
    "to reading files.",
    CHECKS: "Kernels are compared with XLA's, and small random models with transformers on the CPU. A model fails if a "
    "kernel fell back to XLA. The default start's model is compared with itself: its decodes against one prefill of "
    "the same tokens.",
    RESERVE: "In GiB on each device. `reserved` is what sizing keeps free for a step. The other figures are what the "
    "largest program of each kind needs on this device, by the compiler's own count.",
    MEMORY: "In GiB on each device. `arrays` and `limit` are for one process. `device, computed` is all of a stage's "
    "processes at their limits, with their CUDA contexts. `device, measured` is from nvidia-smi, and so includes the "
    "stages `beside` it.",
    ROOFLINE: "What plain XLA reaches on one device, in reading a large array and in a square matmul. A time's share "
    "of the roofline is the least time that its bytes or its FLOPs need at these rates, divided by that time.",
    DECODE: "Greedy, over the steps in which every stream decodes. `unrolled` and `scanned` say how the layers are "
    "compiled, and `WHILE` lets XLA put the scan's loop in a CUDA graph. transformers runs `generate` on one batch, "
    "with its default attention and no compilation.",
    SPECULATION: "One stream with an EAGLE-3 head. A round drafts, checks and settles, and takes as long however many "
    "drafts are right. Random weights get none right, so the rates are computed: each is for that chance of a draft "
    "token being right, given that those before it were.",
    PREFILL: "One prompt a step, and one token generated from each.",
    HOST: "The median time until each device call returns, which is about a whole step if the call waits for the "
    "device. `replayed` is one of those steps, launched over and over with no engine between the launches. `idle` is "
    "the share of a step that this saves, so it leaves out any gaps inside a call.",
    ATTENTION: "One layer, in bfloat16. A block size that is blank is the kernel's own choice.",
    EXPERTS: "In bfloat16, with the pairs of token and expert spread at random.",
    QUANTIZED: "A dense matrix in FP8. A GPU takes few tokens in its kernel, and for more it widens the matrix first.",
    RECURRENCE: "One layer of Gated DeltaNet, as beside 16-bit activations. The bytes are those of the states.",
    UNAVAILABLE: "",
}
