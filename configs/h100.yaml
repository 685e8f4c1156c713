# intarsia serve --config configs/h100.yaml
# One GPU of 80 GB. docs/deployment.md has the memory that this takes.
model: meta-llama/Llama-3.1-8B-Instruct
max-model-len: 32768
