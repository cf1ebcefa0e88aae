"""Say before training if the model's VAE cannot show the footage at all."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from cosmos25.data.cache.ground_truth import read_lossless_video
from cosmos25.data.cache.reader import Cache
from cosmos25.evaluation.fidelity import psnr
from cosmos25.evaluation.verdicts import on_vae
from cosmos25.generation.autoencoder import Autoencoder
from cosmos25.generation.loading import HOST
from cosmos25.model.encoders import load_vae
from cosmos25.model.files import is_miniature, locate_model

logger = logging.getLogger(__name__)
CLIPS = 3


def warn_if_vae_is_blind(args: Namespace, caches: Sequence[Cache]) -> None:
    """Only the miniature's can be: NVIDIA's has seen all kinds of footage, and need not be downloaded for this."""
    model_dir = locate_model(args.pretrained_model_name_or_path, args.revision, parts=())
    if not (is_miniature(model_dir) and any(model_dir.glob("vae/*.safetensors"))):
        return
    with torch.random.fork_rng([]):
        autoencoder = Autoencoder(load_vae(model_dir, HOST), HOST)
    for cache in caches:
        files = islice(sorted(cache.folder.glob("truth/*.mkv")), CLIPS)
        pictures = [video[:1] for video in map(read_lossless_video, files) if video is not None]
        scores = [psnr(autoencoder.decode(autoencoder.encode(each[None]))[0], each) for each in pictures]
        if scores and (warning := on_vae(float(np.median(scores)))):
            logger.warning(f"{cache.name}: {warning}")
