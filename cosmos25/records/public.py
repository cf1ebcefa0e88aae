"""The settings that may leave the machine. Any other may be a key or a path, as a flag that an edit added can."""

from cosmos25.records.run_info import Settings

PUBLIC_SETTINGS = """
    trained pretrained_model_name_or_path init_lora dataset_name clips held_out_clips held_out_by actions outcomes
    dataset_probs seed max_train_steps global_batch_size mixed_precision
    flow_shift high_sigma_prob cfg_dropout conditional_frame_probs conditional_frame_timestep
    learning_rate lr_scheduler lr_scheduler_kwargs lr_warmup_steps max_grad_norm
    adam_beta1 adam_beta2 adam_epsilon adam_weight_decay use_8bit_adam
    rank lora_alpha lora_layers lora_dropout use_dora use_rslora float8_base use_ema ema_rate
"""


def public_settings(settings: Settings) -> Settings:
    """Of a run's settings, in which the model and the data go by their hashes."""
    return {name: value for name, value in settings.items() if name in PUBLIC_SETTINGS.split()}
