"""Reward types. Each gives a completion one raw score, and higher is better.

To add a reward type:
1. specs.py: declare its config as a `Spec` subclass, and add that to `ObjectiveSpec`.
2. A new module, like python.py: implement the `Reward` protocol of interface.py.
3. registry.py: map the spec's `type` to the class in `REWARD_TYPES`.

A TRL reward function needs none of this: use `type: python`.
"""
