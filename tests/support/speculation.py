"""Configs whose number of drafts does not depend on the clock."""


def ngram_drafts(count, prompt_lookup_min=1, prompt_lookup_max=None):
    return {
        "method": "ngram",
        "num_speculative_tokens_per_batch_size": [[1, 8, count], [9, 9, 0]],
        "prompt_lookup_min": prompt_lookup_min,
        "prompt_lookup_max": prompt_lookup_max,
    }
