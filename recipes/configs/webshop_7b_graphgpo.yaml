# GraphGPO with Qwen2.5-7B-Instruct on WebShop, with the credit settings of arXiv 2605.26684.
# accelerate launch --config_file accelerate_configs/zero3.yaml --num_processes 4 recipes/shadow_webshop.py --config recipes/configs/webshop_7b_graphgpo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
credit_method: graphgpo
credit_options: {distance_decay: 0.2}
