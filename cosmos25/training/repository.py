"""The Hub repository that a run pushes to."""

import argparse
import logging

import huggingface_hub as hub

from cosmos25.errors import fail
from cosmos25.hub_errors import HUB_ERRORS

logger = logging.getLogger(__name__)


def check_repository(repo: str, args: argparse.Namespace) -> None:
    """Neither go public nor replace a model unasked."""
    info = hub.model_info(repo)
    if info.private is False and not args.hub_public:
        fail(f"{repo} is public: pass --hub_public to push there, or another --hub_model_id")
    if not args.hub_model_id and any(file.rfilename == "Notice" for file in info.siblings or []):
        fail(f"{repo} already holds a model: name it with --hub_model_id to replace it, or name another")


def push_checkpoint(step: int, args: argparse.Namespace) -> None:
    """The weights, without the optimiser's state. A failure costs no training."""
    weights = f"checkpoint-{step}/{args.settings['trained']}*"
    try:
        hub.upload_folder(repo_id=args.hub_model_id, folder_path=args.output_dir, allow_patterns=weights)
    except (*HUB_ERRORS, ValueError) as error:
        logger.warning(f"checkpoint-{step} is on disk, but could not be pushed ({error})")
