"""Weights between Diffusers', NVIDIA's and ComfyUI's formats. `weights` reads them; `export` writes them."""
