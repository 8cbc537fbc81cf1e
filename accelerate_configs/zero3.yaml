# DeepSpeed ZeRO-3: the weights are sharded too. Give --num_processes for another number of GPUs.
# The precision and the gradient clipping are the trainer's own settings.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_clipping: auto
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
