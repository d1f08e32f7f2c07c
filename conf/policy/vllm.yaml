name: vllm
concurrency: 128
