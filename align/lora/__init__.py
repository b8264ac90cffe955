"""LoRA factors stacked over slots, and the layers that apply them."""
