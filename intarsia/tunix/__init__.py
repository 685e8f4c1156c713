"""Generates the rollouts of Tunix, the JAX trainer, with an engine in the trainer's process."""

from intarsia.tunix.rollout import IntarsiaRollout

__all__ = ["IntarsiaRollout"]
