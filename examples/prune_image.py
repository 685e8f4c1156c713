"""Asks about a photo, then again with the half of its rows that its tower attends to most.

Usage: python examples/prune_image.py [PHOTO]

cat.jpg is "Chelsea" by Stefan van der Walt, from scikit-image's sample data, under CC0.
"""

import sys
from pathlib import Path

from PIL import Image

from intarsia import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"size": {"longest_edge": 1024}})
photo = Image.open(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("cat.jpg"))
[rows] = llm.encode_images(photo, return_scores=True)
better_half = rows.select(rows.scores.argsort()[len(rows) // 2 :])

for name, image in (("The photo", photo), ("Half of its rows", better_half)):
    messages = [{"role": "user", "content": [image, "What animal is this, and what colour are its eyes?"]}]
    [output] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=32), use_tqdm=False)
    print(f"{name}, {len(output.prompt_token_ids)} positions:{output.outputs[0].text}")
