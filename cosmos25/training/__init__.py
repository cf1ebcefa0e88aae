"""What the two trainers call, in the order in which their `main` calls it."""

# isort: off
from cosmos25.training.flags import CONFIRM, FIXED, FREE, NEW_BEST, Args, TrainerParser
from cosmos25.training.launch import make_accelerator
from cosmos25.training.checkpoints.output_dir import open_run, start_run
from cosmos25.training.preflight import preflight
from cosmos25.training.base_model import download_base_model
from cosmos25.training.data.sources import prepare_caches
from cosmos25.training.data.training_data import MicroBatch, TrainingData
from cosmos25.data.cache.reader import Batch, Cache, Row
from cosmos25.training.defaults import resolve_defaults
from cosmos25.training.checkpoints.settings import describe_run
from cosmos25.training.validator import Validator
from cosmos25.training.placement import adapt_to_data, place_model, prepare
from cosmos25.training.adapters import load_adapter_weights, lora_targets, read_init_lora
from cosmos25.training.edits import record_edited_prediction, record_modules_in_prediction
from cosmos25.training.schedules import make_schedule
from cosmos25.training.checkpoints.checkpointer import Checkpointer
from cosmos25.training.trial_pass import try_largest_batch
from cosmos25.training.metrics_logger import MetricsLogger
from cosmos25.evaluation.loss_terms import Loss, loss_terms
from cosmos25.training.step import check_finite, gather_metrics, gradient_norm, stop_if_diverged
from cosmos25.training.publishing import publish

__all__ = [
    "CONFIRM",
    "FIXED",
    "FREE",
    "NEW_BEST",
    "Args",
    "Batch",
    "Cache",
    "Checkpointer",
    "Loss",
    "MetricsLogger",
    "MicroBatch",
    "Row",
    "TrainerParser",
    "TrainingData",
    "Validator",
    "adapt_to_data",
    "check_finite",
    "describe_run",
    "download_base_model",
    "gather_metrics",
    "gradient_norm",
    "load_adapter_weights",
    "lora_targets",
    "loss_terms",
    "make_accelerator",
    "make_schedule",
    "open_run",
    "place_model",
    "preflight",
    "prepare",
    "prepare_caches",
    "publish",
    "read_init_lora",
    "record_edited_prediction",
    "record_modules_in_prediction",
    "resolve_defaults",
    "start_run",
    "stop_if_diverged",
    "try_largest_batch",
]
