"""The grouped matmul of a mixture of experts: a kernel for each back end, whose work follows the chosen experts."""
