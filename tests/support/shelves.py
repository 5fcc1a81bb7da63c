"""ComfyUI's model and output folders in a temporary place, and the nodes that use them."""

from .host import require_host

require_host()

import folder_paths  # noqa: E402

from comfyui_quench.nodes import QuenchLoadModel, QuenchSaveModel  # noqa: E402


def use_folders(monkeypatch, base):
    """Returns the diffusion_models folder. As on a server, what is saved under the default prefix can be loaded."""
    for name in ("diffusion_models", "text_encoders", "vae", "diffusers"):
        (base / name).mkdir(exist_ok=True)
        folders = [str(base / name), str(base / "output" / name)]
        monkeypatch.setitem(folder_paths.folder_names_and_paths, name, (folders, {".safetensors"}))
    monkeypatch.setattr(folder_paths, "output_directory", str(base / "output"))
    return base / "diffusion_models"


def load(name, **options):
    return QuenchLoadModel.execute(str(name), **options).result[0]


def save(model, **options):
    """The file's name, and the lines about what was left out."""
    first, *lines = QuenchSaveModel.execute(model, **options).result[1].splitlines()
    return first.replace("\\", "/").rpartition("/")[2], [line for line in lines if line.startswith("Saved without")]


def offered(node, name):
    return next(entry.options for entry in node.define_schema().inputs if entry.id == name)
