"""Helpers that know nothing of fronts or policies."""
