# intarsia serve --config configs/laptop.yaml
# Few buckets, so it starts quickly, and a KV cache that stays under 512 MiB.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max-model-len: 4096
max-num-seqs: 16
max-num-batched-tokens: 128
kv-cache-memory-bytes: 512M
