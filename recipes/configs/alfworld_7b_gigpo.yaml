# GiGPO with Qwen2.5-7B-Instruct on ALFWorld: a row of Table 1 of the SHADOW paper.
# accelerate launch --config_file accelerate_configs/zero3.yaml --num_processes 4 recipes/shadow_alfworld.py --config recipes/configs/alfworld_7b_gigpo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
credit_method: gigpo
