# HGPO with Qwen2.5-7B-Instruct on WebShop, with the credit settings of arXiv 2602.22817.
# accelerate launch --config_file accelerate_configs/zero3.yaml --num_processes 4 recipes/shadow_webshop.py --config recipes/configs/webshop_7b_hgpo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
credit_method: hgpo
scale_rewards: none
