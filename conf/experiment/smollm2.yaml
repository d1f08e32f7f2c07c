# @package _global_
# For `rlkernel loop`: SmolLM2-135M before and after fine-tuning on cpp winners, sized for two cores.
# The training replies are replayed: Claude wrote them to this collection's batch requests. See docs/evaluate.md.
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
  # Only the teacher sees these. The student is trained and evaluated on the prompt without them.
  hints: >-
    Your answer will teach a very small model, so keep it short and regular: only the file, with no comments and no
    intrinsics. Put one C++ function `run` in a string `source`. It takes the inputs and then the parameters, reads all
    sizes from the tensors, and has one plain loop over the elements. In the loop, load `float x`, and then write one
    statement for each line of `forward`, with the float functions of <cmath>. Build it with
    `ext = load_inline("ext", source, functions=["run"], extra_cflags=["-O3", "-march=native", "-ffast-math"])`.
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
