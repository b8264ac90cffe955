"""Text generation: batched rollouts, and continuous batching of requests."""
