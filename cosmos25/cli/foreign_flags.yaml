# Other trainers' flags, by where they come from. The trainers read an accepted one as `ours`, or do without it.
Diffusers' Cosmos example:
- theirs: --train_data_dir
  ours: --dataset_name
  is_accepted: true
- theirs: --lora_rank
  ours: --rank
  note: Only the LoRA trainer has it.
  is_accepted: true
- theirs: --cfg_dropout_prob
  ours: --cfg_dropout
  is_accepted: true
- theirs: --weight_decay
  ours: --adam_weight_decay
  is_accepted: true
- theirs: --allow_tf32
  note: TF32 speeds up fp32, and on a GPU the step computes in bf16.
  is_accepted: true
- theirs: --dataloader_num_workers
  note: Clips are encoded once, and read ahead of the step.
  is_accepted: true
- theirs: --local_rank
  note: The launcher tells each process its rank.
  is_accepted: true
- theirs: --conditional_frames_probs
  ours: --conditional_frame_probs
  note: It takes the shares of 0, 1 and 2 clean frames, so the example's default is 0,0.5,0.5.
- theirs: --scheduler_warm_up_steps --num_training_steps --scheduler_f_max --scheduler_f_min
  ours: --lr_scheduler
  note: Name lambda_linear, and set warm_up_steps, cycle_lengths, f_max and f_min in --lr_scheduler_kwargs.
- theirs: --do_final_eval
  ours: --validation_prompt
  note: Its videos are made during the run and at its end.
- theirs: --hub_token
  note: Run `hf auth login` or set HF_TOKEN, since a run records its flags.
- theirs: --cache_dir
  note: Set HF_HOME to choose where downloads go.
- theirs: --variant
  ours: --revision
  note: Cosmos has no variants, and its checkpoints are revisions.
- theirs: --logging_dir --tracker_name
  ours: --report_to
  note: Logs lie in --output_dir, which also names the run.
The Cosmos example's evaluation script, for generate.py:
- theirs: --model_id
  ours: --pretrained_model_name_or_path
- theirs: --lora_dir
  ours: --weights
  note: To train on from an adapter, the LoRA trainer has --init_lora.
- theirs: --num_output_frames
  ours: --num_frames
- theirs: --num_steps
  ours: --num_inference_steps
Diffusers' CogVideoX and Flux examples:
- theirs: --instance_data_root --instance_data_dir
  ours: --dataset_name
- theirs: --image_column
  ours: --video_column
  note: A still image becomes a clip of one frame.
- theirs: --cond_image_column
  ours: --extra_column
  note: The images reach the batch, for an edited trainer to use.
- theirs: --id_token
  ours: --trigger_word
- theirs: --instance_prompt
  ours: --default_caption
  note: Clips that have a caption of their own keep it.
- theirs: --resolution
  ours: --height
  note: Give --width too.
- theirs: --max_num_frames
  ours: --num_frames
  note: Videos that are shorter are skipped.
- theirs: --aspect_ratio_buckets --use_aspect_ratio_buckets
  ours: --buckets
  note: It is a flag of preprocess.py.
- theirs: --skip_frames_start --skip_frames_end
  note: Give the dataset start_frame and end_frame columns.
- theirs: --video_reshape_mode --center_crop --random_flip --image_interpolation_mode
  note: Frames are always scaled (bicubic) and cropped at the centre, and never flipped.
- theirs: --repeats
  ours: --num_train_epochs
- theirs: --cache_latents --vae_encode_mode
  note: The VAE's mean is always cached.
- theirs: --enable_tiling --enable_slicing
  ours: --vae_tiling
- theirs: --offload --remote_text_encoder --fsdp_text_encoder
  note: No encoder is on the GPU during a step.
- theirs: --max_sequence_length --text_encoder_out_layers
  note: The model fixes how its 512 tokens are encoded.
- theirs: --train_text_encoder --text_encoder_lr --adam_weight_decay_text_encoder
  note: The text encoder stays frozen. With --raw_text, its projection can be trained.
- theirs: --with_prior_preservation --class_data_dir --class_prompt --num_class_images --prior_loss_weight --prior_generation_precision
    --sample_batch_size
  ours: --dataset_probs
  note: 'There is no prior loss: blend in clips of the class as a second --dataset_name.'
- theirs: --weighting_scheme --logit_mean --logit_std --mode_scale
  ours: --flow_shift
  note: Sigma is a shifted logit-normal, and the loss is unweighted. For another choice, edit draw_sigma.
- theirs: --noised_image_dropout
  ours: --conditional_frame_probs
  note: Its first share is of clips with no clean frame.
- theirs: --optimizer --prodigy_beta3 --prodigy_decouple --prodigy_use_bias_correction --prodigy_safeguard_warmup
  note: The optimiser is AdamW. For another, edit make_optimizer, as docs/editing.md shows.
- theirs: --scale_lr
  ours: --learning_rate
  note: It is never scaled by the batch size, so multiply it yourself.
- theirs: --lr_num_cycles --lr_power
  ours: --lr_scheduler_kwargs
  note: Set num_cycles or power in it.
- theirs: --bnb_quantization_config_path --do_fp8_training
  ours: --float8_base
  note: It saves memory, not time.
- theirs: --upcast_before_saving
  note: What is trained is always saved in fp32.
- theirs: --validation_epochs
  ours: --validation_steps
  note: It counts optimiser steps.
- theirs: --validation_prompt_separator --num_validation_videos --num_validation_images --final_validation_prompt
  ours: --validation_prompt
  note: Repeat the flag for each video.
- theirs: --validation_images --validation_image
  ours: --validation_file
  note: Each entry can name its first frame.
- theirs: --skip_final_inference
  note: Videos are made only of validation prompts and episodes.
- theirs: --use_dynamic_cfg
  ours: --guidance_scale
  note: Guidance is constant, as in NVIDIA's sampler.
- theirs: --nccl_timeout
  note: Processes wait two hours for each other.
- theirs: --enable_npu_flash_attention
  note: PyTorch chooses the attention kernel, and NPUs are not supported.
FastVideo's flags and NVIDIA's config keys:
- theirs: --data_path --dataset_dir
  ours: --dataset_name
  note: Name the videos, and not FastVideo's Parquet cache.
- theirs: --num_height
  ours: --height
- theirs: --num_width
  ours: --width
- theirs: --video_size
  ours: --height
  note: Give --width too.
- theirs: --lora_target_modules
  ours: --lora_layers
  note: It takes Diffusers' names of the layers.
- theirs: --max_iter
  ours: --max_train_steps
- theirs: --lr
  ours: --learning_rate
- theirs: --training_cfg_rate
  ours: --cfg_dropout
- theirs: --training_state_checkpointing_steps --save_iter
  ours: --checkpointing_steps
- theirs: --sp_size
  ours: --context_parallel_size
- theirs: --validation_dataset_file
  ours: --validation_file
- theirs: --validation_sampling_steps
  ours: --num_inference_steps
The other trainer:
- theirs: --rank --lora_alpha --lora_layers --lora_dropout --use_dora --use_rslora --init_lora --float8_base
  note: Only the LoRA trainer, train_cosmos25_t2w_lora.py, has it.
- theirs: --use_ema --ema_rate --ema_on_host
  note: Only the full trainer, train_cosmos25_t2w.py, has it.
