"""Each rank's host memory while a model is loaded and sharded for a full fine-tune under FSDP2.

    ACCELERATE_USE_CPU=true accelerate launch --config_file accelerate_configs/fsdp2.yaml --num_processes 2 \\
        benchmarks/sharded_load.py outputs/real_size/model

On a CPU the shards themselves are in host memory too; on GPUs they are not.
"""

import argparse
import threading
import time
from pathlib import Path

import psutil
import torch
from diffusers import CosmosTransformer3DModel

import train_cosmos25_t2w as trainer
from cosmos25.model.files import stored_tensors
from cosmos25.training import make_accelerator
from cosmos25.training.sharding import local_part, shard_model

GIB = 2**30


def own_memory() -> int:
    """Without mapped files, of which all ranks share one copy."""
    usage = psutil.Process().memory_info()
    return usage.rss - usage.shared


def main(model_dir: Path) -> None:
    args = trainer.parse_args([])
    accelerator, readings = make_accelerator(args), [own_memory()]

    def keep_reading() -> None:
        while True:
            readings.append(own_memory())
            time.sleep(0.01)

    threading.Thread(target=keep_reading, daemon=True).start()
    folder = model_dir / "transformer"
    stored_dtype = dict(stored_tensors(folder))["proj_out.weight"].dtype  # as the trainers load it under FSDP2
    transformer = CosmosTransformer3DModel.from_pretrained(folder, torch_dtype=stored_dtype)
    loaded = own_memory() - readings[0]
    trainer.unfreeze(transformer, args)
    shard_model(transformer, torch.float32, accelerator)
    whole, share = (sum(part(p).numel() * 4 for p in transformer.parameters()) for part in (torch.detach, local_part))
    print(
        f"rank {accelerator.process_index}: {loaded / GIB:.2f} GiB after loading, peak"
        f" {(max(readings) - readings[0]) / GIB:.2f}; its shards are {share / GIB:.2f} of {whole / GIB:.2f} in fp32"
    )
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir", type=Path)
    main(parser.parse_args().model_dir)
