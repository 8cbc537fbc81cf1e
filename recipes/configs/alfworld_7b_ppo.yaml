# PPO with Qwen2.5-7B-Instruct on ALFWorld, with the value head on the policy.
# accelerate launch --config_file accelerate_configs/zero3.yaml --num_processes 4 recipes/ppo.py alfworld --config recipes/configs/alfworld_7b_ppo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
