# @package _global_
# For `rlkernel loop`: SmolLM2-135M before and after fine-tuning on cpp winners, sized for two cores.
# No model wrote the training replies: scripts/script_replies.py does, by rule. docs/evaluate.md has the commands.
run_dir: datasets/smollm2
backend: cpp
iterations: 1
problems:
  name: generated
  level: 1
  operators: 3
  limit: 350
policy:
  name: replay
  path: datasets/smollm2-replies.jsonl
search:
  name: best_of_n
  rounds: 1
  ideas: 1
  variants: 1
  brief: true
train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 1e-3
  accumulate: 1
  lora:
    rank: 32
  trl:
    warmup_steps: 10
    gradient_checkpointing: false
student:
  max_tokens: 512
  temperature: 0
  batch_size: 30
evaluate:
  problems:
    limit: 60
