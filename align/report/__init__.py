"""Evaluation results as HTML, plots, CSV and terminal tables."""
