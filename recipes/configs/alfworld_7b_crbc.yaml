# CRBC with Qwen2.5-7B-Instruct on ALFWorld, with the credit settings of arXiv 2609.35082.
# accelerate launch --config_file accelerate_configs/zero3.yaml --num_processes 4 recipes/shadow_alfworld.py --config recipes/configs/alfworld_7b_crbc.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
credit_method: crbc
scale_rewards: group
