# FSDP2 over two nodes of eight GPUs. On each node pass --machine_rank and --main_process_ip (the first node's).
# For DDP, set distributed_type to MULTI_GPU and delete fsdp_config.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: CosmosTransformerBlock
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
