"""The parts of scripts/bench_front.py."""
