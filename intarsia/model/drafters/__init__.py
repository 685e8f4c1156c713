"""Small models and heads that guess a target's next tokens. `drafter.py` has their interface."""
