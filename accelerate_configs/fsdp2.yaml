# Weights, gradients and optimiser state sharded over the GPUs. Pass --num_processes for another count.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: CosmosTransformerBlock
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
