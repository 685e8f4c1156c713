# intarsia serve --config configs/v5e-4.yaml
# One TPU VM with four chips. docs/deployment.md has the memory that this takes.
model: meta-llama/Llama-3.1-8B-Instruct
tensor-parallel-size: 4
max-model-len: 32768
