# SHADOW with Qwen2.5-1.5B-Instruct on WebShop: a row of Table 1 of the SHADOW paper.
# accelerate launch --config_file accelerate_configs/zero3.yaml recipes/shadow_webshop.py --config recipes/configs/webshop_1.5b_shadow.yaml
preset: gpu
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
credit_method: shadow
gae_lambda: 0
dca_weight: 30
