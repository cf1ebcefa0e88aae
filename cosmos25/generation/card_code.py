"""The Python that a model card shows. Every value goes in through `repr`, so that a user's text stays text."""

from cosmos25.convert.locating import LORA_FILE
from cosmos25.convert.training_info import TrainingInfo
from cosmos25.model.files import default_revision

LOCAL_BASE = "path/to/the_base_model"
MINIATURE_PREAMBLE = """from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model.files import MINIATURE_DIR
"""
GUARDRAIL_PREAMBLE = "\n# The pipeline loads NVIDIA's guardrail: pip install cosmos_guardrail"


def example_code(info: TrainingInfo, weights: str, is_lora: bool) -> str:
    """A whole program that uses the weights at `weights`, which is a Hub id or a folder."""
    if info.actions:
        code = _world_model_example(info, weights)
    elif info.trainer_flags:
        words = ["--weights", weights, "--trainer", "mine.py", "--prompt", "Describe the video here."]
        words += [f"--extra={name}=FILE" for name in info.extras or ()]
        code = f"import generate  # the script in cosmos25\n\ngenerate.main(generate.parse_args({words!r}))"
    else:
        code = _diffusers_example(info, weights, is_lora)
    return code.replace("`", r"\x60")  # a backtick in a string could end the card's code block


def _diffusers_example(info: TrainingInfo, weights: str, is_lora: bool) -> str:
    is_miniature = info.base_model == "miniature"
    dtype = "torch_dtype=torch.float32" if is_miniature else "torch_dtype=torch.bfloat16"
    base = [repr(info.base_model or LOCAL_BASE)]
    if is_miniature:
        base = ["MINIATURE_DIR", "safety_checker=MiniatureChecker()"]
    if revision := default_revision(info.base_model or "", info.revision):
        base.append(f"revision={revision!r}")
    base.append(dtype)
    if is_lora:
        classes = "Cosmos2_5_PredictBasePipeline"
        loading = f"""pipe = Cosmos2_5_PredictBasePipeline.from_pretrained({_a_line_each(base)})
pipe.load_lora_weights({weights!r}, weight_name={LORA_FILE!r})"""
    else:
        classes = "Cosmos2_5_PredictBasePipeline, CosmosTransformer3DModel"
        own = [repr(weights), "subfolder='transformer'", dtype]
        base.append("transformer=transformer")
        loading = f"""transformer = CosmosTransformer3DModel.from_pretrained({_a_line_each(own)})
pipe = Cosmos2_5_PredictBasePipeline.from_pretrained({_a_line_each(base)})"""
    prompt = info.caption or info.with_trigger_word("Describe the video here.")
    settings = {"prompt": prompt, **info.shape, "conditional_frame_timestep": info.conditional_frame_timestep}
    arguments = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
    arguments.append("generator=torch.Generator().manual_seed(0)")
    preamble = MINIATURE_PREAMBLE if is_miniature else GUARDRAIL_PREAMBLE
    return f"""import torch
from diffusers import {classes}
from diffusers.utils import encode_video
{preamble}
{loading}
pipe.to('cuda' if torch.cuda.is_available() else 'cpu')
output = pipe({_a_line_each(arguments)})
encode_video(output.frames[0], fps={round(info.fps or 16)}, output_path='video.mp4')"""


def _world_model_example(info: TrainingInfo, weights: str) -> str:
    pictures = [f"{each.short_name!r}: np.zeros(({each.height}, {each.width}, 3), np.uint8)" for each in info.tiles]
    frame = f"{{{', '.join(pictures)}}}" if pictures else "np.zeros((model.height, model.width, 3), np.uint8)"
    prompt = ", prompt='Describe the task here.'" if info.caption is None else ""
    state = ", state=model.info.states.mean" if info.states else ""
    return f"""import numpy as np
from cosmos25 import WorldModel

model = WorldModel.from_pretrained({_loading(info, weights)})
frame = {frame}  # RGB, of any size
actions = np.tile(model.action_spec.mean, (model.chunk_length, 1))  # your actions, in the dataset's units
video = model.rollout(frame, actions{prompt})  # uint8 [frames, height, width, 3]

# With a policy in the loop:
episode = model.start(frame{prompt}{state})
for _ in range(2):
    frames = episode.step(actions)  # choose the actions from episode.observation"""


def env_code(info: TrainingInfo, weights: str) -> str:
    """The env.py that LeRobot's EnvHub loads."""
    return f"""import cosmos25


def make_env(n_envs=1, use_async_envs=False, cfg=None, dataset_name='user/my_robot', **options):
    return cosmos25.make_env({_loading(info, weights)}, dataset_name=dataset_name, n_envs=n_envs, **options)
""".replace("`", r"\x60")


def _loading(info: TrainingInfo, weights: str) -> str:
    base = "" if info.base_model else f", base_model={LOCAL_BASE!r}"
    return f"{weights!r}{base}" + ", trainer='mine.py'" * bool(info.trainer_flags)


def _a_line_each(arguments: list[str]) -> str:
    return "\n" + "".join(f"    {argument},\n" for argument in arguments)
