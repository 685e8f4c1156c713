"""From prompts to outputs: scheduler, KV pages, steps and the engine. Internal."""
