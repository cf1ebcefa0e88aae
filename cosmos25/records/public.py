"""All that may leave the machine. Anything else may be private: footage, a caption, a path, or a key in a flag."""

from cosmos25.records.run_info import RunInfo, Settings

PREDICTIONS = "validation videos without any true frame, with the prompts that you typed"
TRACKED = f"the output folder's name, the metrics, the recipe's settings, the flags that are numbers, and {PREDICTIONS}"
# The log says this before the first upload.
UPLOADS = {
    "model": (
        "the weights, training_info.json (the shape, the trigger word, and a world model's column names, statistics and"
        f" only caption), a model card with the held-out losses and the recipe's settings, and {PREDICTIONS}"
    ),
    "cache": (
        "latents, which decode back into the footage, text features, the captions, the files' names, any extra columns,"
        " and true frames of the clips that may be held out"
    ),
    "wandb": f"{TRACKED}; also the machine's load",
    "tensorboard": TRACKED,
}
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


def tracked_settings(run_info: RunInfo) -> Settings:
    numbers: Settings = {name: value for name, value in run_info.flags.items() if isinstance(value, int | float)}
    return numbers | public_settings(run_info.settings)
