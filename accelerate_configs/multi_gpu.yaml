# A whole copy of the model on each GPU (DDP). Give --num_processes for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
mixed_precision: bf16
