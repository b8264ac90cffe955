"""The parts of the benchmarks and of `scripts/check_gpu.py`."""
