name: vllm
concurrency: 128
retries: 4
