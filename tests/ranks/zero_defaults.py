"""DeepSpeed's sizes suit real models. Under them, all weights of a tiny one would stay gathered."""


def change_zero_defaults(**sizes):
    """For this process. A config's own values still win."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    for name, size in sizes.items():
        DeepSpeedZeroConfig.model_fields[name].default = size
    DeepSpeedZeroConfig.model_rebuild(force=True)
