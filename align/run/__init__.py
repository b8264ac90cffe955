"""The run directory, its stored records, and the trained front that it holds."""
