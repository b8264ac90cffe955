"""The training loop, its routes and controller, PPO, and checkpoints."""
