"""Sampling and scoring completions, for training and evaluation alike."""
