# GiGPO with Qwen2.5-1.5B-Instruct on ALFWorld: a row of Tables 1 and 2 of the SHADOW paper.
# accelerate launch --config_file accelerate_configs/zero3.yaml recipes/shadow_alfworld.py --config recipes/configs/alfworld_1.5b_gigpo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
credit_method: gigpo
