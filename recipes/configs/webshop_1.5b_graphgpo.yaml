# GraphGPO with Qwen2.5-1.5B-Instruct on WebShop, with the credit settings of arXiv 2605.26684.
# accelerate launch --config_file accelerate_configs/zero3.yaml recipes/shadow_webshop.py --config recipes/configs/webshop_1.5b_graphgpo.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
credit_method: graphgpo
credit_options: {distance_decay: 0.2}
