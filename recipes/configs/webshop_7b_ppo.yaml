# PPO with Qwen2.5-7B-Instruct on WebShop, with the value head on the policy.
# accelerate launch --config_file accelerate_configs/zero3.yaml --num_processes 4 recipes/ppo.py webshop --config recipes/configs/webshop_7b_ppo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
