# Defaults live with each component's config class: `rlkernel COMMAND --help` lists them.
defaults:
  - _self_
  - problems: null
  - policy: null
  - search: null
  - grader: null
  - card: null
  - recipe: null
  - experiment: null
