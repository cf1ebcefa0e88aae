"""The commands that made the fixtures of release b888e7b."""

LORA, FULL = "train_cosmos25_t2w_lora", "train_cosmos25_t2w"
SCRIPTS = [LORA, FULL, "preprocess", "generate", "export", "quickstart"]
COMMON_FLAGS = (
    "--dataset_name cache --max_train_steps 4 --checkpointing_steps 2 --train_batch_size 2 --learning_rate 1e-3"
    " --eval_fraction 0.2 --conditional_frame_probs 2,1,1 --mixed_precision no --compile off"
)
SMALL_MODEL = "--pretrained_model_name_or_path small_model"
RUNS = {
    "lora": (LORA, "--rank 2 --lora_alpha 4 --lr_scheduler cosine --lr_warmup_steps 1 --gradient_accumulation_steps 2"),
    "lora_8bit": (LORA, "--rank 32 --lora_layers 0.attn1.to_q --use_8bit_adam"),
    "full": (FULL, SMALL_MODEL),
    "full_8bit_ema": (FULL, f"{SMALL_MODEL} --use_8bit_adam --use_ema"),
}
