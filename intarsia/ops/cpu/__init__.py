"""The C++ source of the CPU kernels, and its build."""
