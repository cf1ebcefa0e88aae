import pytest

from cosmos25.model import encoders


@pytest.fixture
def encoded(monkeypatch):
    """Calling it gives the distinct clips and the captions that reached the real encoders since the last call."""
    seen_clips, seen_captions = {}, []
    encode_clips, encode_prompts = encoders.encode_clips, encoders.encode_prompts

    def watch_clips(vae, batch):
        seen_clips.update({clip.tobytes(): clip for clip in batch})
        return encode_clips(vae, batch)

    def watch_prompts(model_dir, prompts, *args, **kwargs):
        seen_captions.extend(prompts)
        return encode_prompts(model_dir, prompts, *args, **kwargs)

    def take():
        taken = list(seen_clips.values()), list(seen_captions)
        seen_clips.clear()
        seen_captions.clear()
        return taken

    monkeypatch.setattr(encoders, "encode_clips", watch_clips)
    monkeypatch.setattr(encoders, "encode_prompts", watch_prompts)
    return take


@pytest.fixture
def no_weights(monkeypatch):
    for loader in ("load_vae", "_load_language_model"):
        monkeypatch.setattr(encoders, loader, lambda *_, **__: pytest.fail("a model was loaded"))
