# @package _global_
# The search in datasets/example: the seven headline problems, in plain CUDA. Add a policy.
run_dir: datasets/headline
backend: cuda
problems:
  name: bundled
  ids: [headline]
grader:
  libraries: false
search:
  rounds: 5
  ideas: 2
  variants: 2
  patience: null
