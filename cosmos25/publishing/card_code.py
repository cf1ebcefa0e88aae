"""The Python that a model card shows. Every value goes in through `repr`, so that a user's text stays text."""

from cosmos25.convert.training_info import LORA_FILE, TrainingInfo
from cosmos25.model.clip_shape import DEFAULT_FPS
from cosmos25.model.files import default_revision

LOCAL_BASE = "path/to/the_base_model"
MINIATURE_PREAMBLE = """from cosmos25.generation.guardrail import MiniatureChecker
from cosmos25.model.files import MINIATURE_DIR
"""
GUARDRAIL_PREAMBLE = "\n# The pipeline loads NVIDIA's guardrail: pip install cosmos_guardrail"
PIPELINE = "Cosmos2_5_PredictBasePipeline"


def example_code(info: TrainingInfo, weights: str, subfolder: str | None) -> str:
    """A whole program that uses the weights at `weights`, which is a Hub id or a folder. A LoRA has no subfolder."""
    if info.actions:
        return _without_backticks(_world_model_example(info, weights))
    if info.trainer_flags:
        return _without_backticks(_edited_trainer_example(info, weights))
    return _without_backticks(_diffusers_example(info, weights, subfolder))


def env_code(info: TrainingInfo, weights: str) -> str:
    """The env.py that LeRobot's EnvHub loads."""
    arguments = _loading_arguments(info, weights)
    code = f"""import cosmos25


def make_env(n_envs=1, use_async_envs=False, cfg=None, dataset_name='user/my_robot', **options):
    return cosmos25.make_env({arguments}, dataset_name=dataset_name, n_envs=n_envs, **options)
"""
    return _without_backticks(code)


def _without_backticks(code: str) -> str:
    """One in a string could end the card's code block."""
    return code.replace("`", r"\x60")


def _edited_trainer_example(info: TrainingInfo, weights: str) -> str:
    words = ["--weights", weights, "--trainer", "mine.py", "--prompt", "Describe the video here."]
    words += [f"--extra={name}=FILE" for name in info.extras or ()]
    return f"import generate  # the script in cosmos25\n\ngenerate.main(generate.parse_args({words!r}))"


def _diffusers_example(info: TrainingInfo, weights: str, subfolder: str | None) -> str:
    if info.base_model == "miniature":
        preamble = MINIATURE_PREAMBLE
        base = ["MINIATURE_DIR", "safety_checker=MiniatureChecker()"]
        dtype = "torch_dtype=torch.float32"
    else:
        preamble = GUARDRAIL_PREAMBLE
        base = [repr(info.base_model or LOCAL_BASE)]
        dtype = "torch_dtype=torch.bfloat16"
    if revision := default_revision(info.base_model or "", info.revision):
        base.append(f"revision={revision!r}")
    base.append(dtype)

    if not subfolder:
        classes = PIPELINE
        loading = f"""pipe = {PIPELINE}.from_pretrained({_one_a_line(base)})
pipe.load_lora_weights({weights!r}, weight_name={LORA_FILE!r})"""
    else:
        classes = f"{PIPELINE}, CosmosTransformer3DModel"
        transformer = [repr(weights), f"subfolder={subfolder!r}", dtype]
        base.append("transformer=transformer")
        loading = f"""transformer = CosmosTransformer3DModel.from_pretrained({_one_a_line(transformer)})
pipe = {PIPELINE}.from_pretrained({_one_a_line(base)})"""

    prompt = info.with_trigger_word("Describe the video here.")
    settings = {"prompt": prompt, **info.shape, "conditional_frame_timestep": info.conditional_frame_timestep}
    arguments = [f"{name}={value!r}" for name, value in settings.items() if value is not None]
    arguments.append("generator=torch.Generator().manual_seed(0)")
    return f"""import torch
from diffusers import {classes}
from diffusers.utils import encode_video
{preamble}
{loading}
pipe.to('cuda' if torch.cuda.is_available() else 'cpu')
output = pipe({_one_a_line(arguments)})
encode_video(output.frames[0], fps={round(info.fps or DEFAULT_FPS)}, output_path='video.mp4')"""


def _world_model_example(info: TrainingInfo, weights: str) -> str:
    pictures = [f"{each.short_name!r}: np.zeros(({each.height}, {each.width}, 3), np.uint8)" for each in info.tiles]
    frame = "{" + ", ".join(pictures) + "}" if pictures else "np.zeros((model.height, model.width, 3), np.uint8)"
    prompt = ", prompt='Describe the task here.'" if info.caption is None else ""
    state = ", state=model.info.states.mean" if info.states else ""
    return f"""import numpy as np
from cosmos25 import WorldModel

model = WorldModel.from_pretrained({_loading_arguments(info, weights)})
frame = {frame}  # RGB, of any size
actions = np.tile(model.action_spec.mean, (model.chunk_length, 1))  # your actions, in the dataset's units
video = model.rollout(frame, actions{prompt})  # uint8 [frames, height, width, 3]

# With a policy in the loop:
episode = model.start(frame{prompt}{state})
for _ in range(2):
    frames = episode.step(actions)  # choose the actions from episode.observation"""


def _loading_arguments(info: TrainingInfo, weights: str) -> str:
    arguments = [repr(weights)]
    if not info.base_model:
        arguments.append(f"base_model={LOCAL_BASE!r}")
    if info.trainer_flags:
        arguments.append("trainer='mine.py'")
    return ", ".join(arguments)


def _one_a_line(arguments: list[str]) -> str:
    return "\n" + "".join(f"    {argument},\n" for argument in arguments)
