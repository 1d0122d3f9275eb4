"""Writes the list of the functions of public packages, whose names `export --redact` keeps.

    python scripts/public_functions.py SITE_PACKAGES... > daemon/history/redaction/public_functions.py

It reads the packages' sources in the given folders, and imports none of them. The files are those that a training
job's stacks pass through. The code of models is left out, since a model's name is what a user may want to hide.
"""

import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

FILES = {
    "torch": "_tensor functional serialization _ops _compile _jit_internal storage",
    "torch/autograd": "__init__ graph function grad_mode profiler",
    "torch/amp": "autocast_mode grad_scaler",
    "torch/cuda": "__init__ streams graphs",
    "torch/distributed": "distributed_c10d c10d_logger run",
    "torch/distributed/checkpoint": "state_dict_saver state_dict_loader filesystem",
    "torch/distributed/fsdp": "fully_sharded_data_parallel _runtime_utils",
    "torch/distributed/fsdp/_fully_shard": "_fsdp_state _fsdp_param_group _fsdp_collectives",
    "torch/multiprocessing": "spawn reductions queue",
    "torch/nn": "functional",
    "torch/nn/modules": "module container linear conv batchnorm normalization activation pooling dropout sparse loss"
    " transformer",
    "torch/nn/parallel": "distributed",
    "torch/nn/utils": "clip_grad",
    "torch/optim": "optimizer adam adamw sgd lr_scheduler",
    "torch/utils": "_contextlib checkpoint",
    "torch/utils/data": "dataloader dataset sampler",
    "torch/utils/data/_utils": "worker fetch collate pin_memory signal_handling",
    "torch/_dynamo": "eval_frame convert_frame",
    "torch/_inductor": "compile_fx async_compile",
    "torchvision/datasets": "folder",
    "torchvision/transforms": "transforms functional _functional_pil _functional_tensor",
    "torchvision/transforms/v2": "_transform _container _geometry _color _misc",
    "PIL": "Image ImageFile ImageOps ImageEnhance JpegImagePlugin PngImagePlugin",
    "numpy/_core": "fromnumeric numeric shape_base _methods",
    "numpy/lib": "_npyio_impl _format_impl _arraypad_impl",
    "lightning/pytorch/loops": "fit_loop training_epoch_loop evaluation_loop fetchers utilities",
    "lightning/pytorch/loops/optimization": "automatic",
    "lightning/pytorch/strategies": "strategy ddp",
    "lightning/pytorch/strategies/launchers": "subprocess_script",
    "lightning/pytorch/trainer": "trainer call",
    "lightning/pytorch/utilities": "combined_loader",
    "accelerate": "accelerator data_loader optimizer",
    "transformers": "trainer modeling_utils tokenization_utils_base",
    "datasets": "arrow_dataset",
    "safetensors": "torch",
    "tqdm": "std",
    "jax/_src": "api pjit dispatch array",
}
DEFINITION = re.compile(r"^\s*(?:async def|def|class) (\w+)\s*[(:\[]", re.MULTILINE)
HEAD = '''"""The classes and functions of known packages, by file. `scripts/public_functions.py` writes this module."""

PUBLIC_FUNCTIONS = """'''


def main(roots: list[Path]) -> None:
    names: defaultdict[str, set[str]] = defaultdict(set)
    for folder, modules in FILES.items():
        for module in modules.split():
            for source in filter(Path.exists, (root / folder / f"{module}.py" for root in roots)):
                names[f"{source.parent.name}/{source.name}"].update(DEFINITION.findall(source.read_text("utf-8")))
            if not names[f"{Path(folder).name}/{module}.py"]:
                sys.exit(f"none of the folders has {folder}/{module}.py")
    entries = (f"{file}\n{textwrap.fill(' '.join(sorted(found)), 120)}" for file, found in sorted(names.items()))
    print(HEAD, "\n\n".join(entries), '"""', sep="\n")


if __name__ == "__main__":
    main([Path(root) for root in sys.argv[1:]])
