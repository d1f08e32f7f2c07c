# For `accelerate launch --config_file`: one machine, with the weights sharded over its cards.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true # only the first process reads the weights
  fsdp_state_dict_type: FULL_STATE_DICT # so that a policy can load the result
  fsdp_activation_checkpointing: false # TRL turns on the model's own
