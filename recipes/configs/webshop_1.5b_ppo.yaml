# PPO with Qwen2.5-1.5B-Instruct on WebShop, with a separate critic as in the papers.
# accelerate launch --config_file accelerate_configs/zero3.yaml recipes/ppo.py webshop --config recipes/configs/webshop_1.5b_ppo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
separate_value_model: true
