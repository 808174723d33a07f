"""Reads the kernels of a HIP build and checks their machine code. Needs only LLVM's tools."""
