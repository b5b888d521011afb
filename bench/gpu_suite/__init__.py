"""The stages of the GPU test suite, which `python -m bench.gpu` runs."""
