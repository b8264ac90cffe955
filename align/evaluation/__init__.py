"""Held-out evaluation as numbers: scoring, summary, diagnostics and selection."""
