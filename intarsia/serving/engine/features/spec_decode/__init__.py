"""Speculative decoding: draft tokens are proposed, checked in one step, and taken back where they were wrong.

A draft is checked by drawing at each of its positions as usual, and holds as far as the draws agree with it. A draw
depends only on the seed, the index and the logits, so up to rounding, speculation does not change the output.
"""
