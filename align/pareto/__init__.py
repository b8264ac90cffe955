"""Front mathematics for any problem. Everything here minimizes.

Beside the project's axes, names end in G (nodes of a grid), D (decision variables) and
N (reference points).
"""

# Config validation imports `rays`, and must not wait for torch or scipy to load.
lazy from align.pareto.learning import learn_front
lazy from align.pareto.spacing import surf

__all__ = ["learn_front", "surf"]
