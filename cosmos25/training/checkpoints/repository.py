"""The Hub repository that a run pushes to."""

import argparse
import logging

import huggingface_hub as hub

from cosmos25.convert.locating import LORA_FILE
from cosmos25.errors import fail
from cosmos25.storage.hub import HUB_ERRORS
from cosmos25.training.checkpoints.run_record import flags_before_resuming

logger = logging.getLogger(__name__)


def check_repository(repo: str, weights: str, args: argparse.Namespace) -> None:
    """Neither go public nor replace a model unasked."""
    info = hub.model_info(repo)
    if info.private is False and not args.hub_public:
        fail(f"{repo} is public: pass --hub_public to push there, or another --hub_model_id")
    files = [file.rfilename for file in info.siblings or []]
    if other := [
        file for file in files if file.startswith((LORA_FILE, "transformer/")) and not file.startswith(weights)
    ]:
        fail(
            f"{repo} holds another kind of weights ({other[0]}), which loaders could take: name another --hub_model_id"
        )
    if "Notice" in files and repo != flags_before_resuming(args).get("hub_model_id") and not args.hub_model_id:
        fail(f"{repo} already holds a model: name it with --hub_model_id to replace it, or name another")


def push_checkpoint(step: int, args: argparse.Namespace) -> None:
    """The weights, without the optimiser's state. A failure costs no training."""
    weights = [f"checkpoint-{step}/{folder}{args.settings['trained']}*" for folder in ("", "ema/")]
    try:
        hub.upload_folder(
            repo_id=args.hub_model_id, folder_path=args.output_dir, allow_patterns=weights, delete_patterns=weights
        )
    except (*HUB_ERRORS, ValueError) as error:
        logger.warning(f"checkpoint-{step} is on disk, but could not be pushed ({error})")
