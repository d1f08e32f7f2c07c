# @package _global_
# GRPO at 16,000 tokens on eight 80 GB cards: four train under conf/accelerate/fsdp.yaml, two sample and two grade.
# It has not run at this size. docs/train.md has the commands.
model: checkpoints/sft
method: grpo
out: checkpoints/grpo
max_tokens: 16000
steps: 200
save_steps: 5
batch_size: 1
accumulate: 16 # on four cards, 8 problems with 8 replies each
learning_rate: 1e-5
grpo:
  generations: 8
  reply_tokens: 12000
  vllm_url: http://127.0.0.1:8000
grader:
  url: http://127.0.0.1:8400
trl:
  lr_scheduler_type: constant
