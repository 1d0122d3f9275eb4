"""Made-up paths of Python files, each with whose code it holds. Both Python and BPF must tell them apart."""

from stallwatch.probes.symbols.own_code import Origin

SITE = "/venv/lib/python3.11/site-packages"
ORIGINS = {
    "train.py": Origin.OWN,
    "/home/ada/torch/train.py": Origin.OWN,
    "/home/ada/python3.11/main.py": Origin.OWN,
    "/srv/speech/bin/asr.py": Origin.OWN,
    "/srv/my-site-packages/model.py": Origin.OWN,
    "/home/李/模型.py": Origin.OWN,
    f"{SITE}/mine/loop.py": Origin.INSTALLED,
    f"{SITE}/mine/torch/layers.py": Origin.INSTALLED,
    f"{SITE}/mine/{'deep/' * 40}far.py": Origin.INSTALLED,
    "/venv/bin/train": Origin.INSTALLED,
    f"{SITE}/torch/nn/modules/module.py": Origin.LIBRARY,
    f"{SITE}/typing_extensions.py": Origin.LIBRARY,
    f"/home/李{SITE}/jax/api.py": Origin.LIBRARY,
    f"/home/🙂{SITE}/flax/linen.py": Origin.LIBRARY,
    "/usr/lib/python3/dist-packages/numpy/lib/npyio.py": Origin.LIBRARY,
    "/usr/lib64/python3.12/multiprocessing/queues.py": Origin.LIBRARY,
    "<frozen importlib._bootstrap>": Origin.LIBRARY,
    "<eval_with_key>.3 from /srv/model.py:9 in forward": Origin.LIBRARY,
    f"/scratch/cache/ab/cab{'x' * 49}.py": Origin.LIBRARY,
}
