"""Holds what turns a prompt's hidden states into its embedding or its scores, as the model's folder says."""
