"""A stand-in for the HIP runtime, which runs kernels in the interpreter."""
