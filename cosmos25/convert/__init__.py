"""Weights between Diffusers', NVIDIA's and ComfyUI's formats. `cosmos25.weights` reads them; `export` writes them."""
