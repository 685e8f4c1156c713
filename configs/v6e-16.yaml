# On each host of the slice: intarsia serve --config configs/v6e-16.yaml
# docs/deployment.md has the memory that this takes.
model: meta-llama/Llama-3.1-70B-Instruct
tensor-parallel-size: 16
max-model-len: 32768
