"""LoRA adapters on a rank: the matrices that can take one, and the slots that hold them."""
