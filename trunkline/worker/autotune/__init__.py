"""The self-test and tuner of the Triton kernels."""
