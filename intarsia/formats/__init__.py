"""File formats that both requests and checkpoints come in. Internal, and free of JAX and torch."""
