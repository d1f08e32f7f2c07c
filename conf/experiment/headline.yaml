# @package _global_
# The seven headline problems, in plain CUDA. datasets/example has its first two rounds. Add a policy.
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
