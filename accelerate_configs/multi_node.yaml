# DeepSpeed ZeRO-3 on two machines of eight GPUs, which must share the output folder. Run it on each of them, with
# --machine_rank 0 or 1, and with the first one's address as --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_clipping: auto
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
