"""The step loop: it schedules requests and turns them into steps. It imports no JAX."""
