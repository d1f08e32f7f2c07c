name: transformers
max_tokens: 2048
