# @package _global_
# SFT of a 7B to 32B model at 16,000 tokens, on eight 80 GB cards under conf/accelerate/fsdp.yaml.
# It has not run at this size. docs/train.md has the commands.
model: Qwen/Qwen3-32B
method: sft
out: checkpoints/sft
max_tokens: 16000
epochs: 2
batch_size: 1
accumulate: 4 # 32 rows a step
learning_rate: 1e-4
lora:
  rank: 64
trl:
  lr_scheduler_type: cosine
  warmup_steps: 10
