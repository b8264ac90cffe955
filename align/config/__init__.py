"""The schema of a run's config. `align.recipe` loads it from a file."""
