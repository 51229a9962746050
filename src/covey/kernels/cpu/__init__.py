"""Small CPU kernels, compiled on first use. Each has a plain equivalent in torch, which runs where they cannot."""
