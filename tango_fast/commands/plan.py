"""`tango-fast plan`: what a config would need on some GPUs, from its models' shapes alone."""

import json

from tango_fast.config import Config
from tango_fast.errors import InputError
from tango_fast.model.attention import repeats_keys
from tango_fast.model.known import find_shape
from tango_fast.planning.footprint import GIB, Hardware
from tango_fast.planning.search import make_plan, remedies, shortfall

_GPU_GIB, _HOST_GIB_PER_GPU = 80, 128


def plan(config: Config, gpus: int, per_node: int, as_json: bool) -> None:
    if min(gpus, per_node) < 1 or gpus % min(gpus, per_node):
        raise InputError(f"--gpus {gpus} does not fill nodes of --gpus-per-node {per_node}: change one of them")
    both = {
        "generator": config.generator.model,
        "verifier": config.verifier.model,
    }  # a disabled one lends its shape too
    named = {role: model for role, model in both.items() if model}
    if not named:
        raise InputError("generator.model is not set: give a model's folder or its Hugging Face name")
    models = {role: named.get(role) or next(iter(named.values())) for role in config.roles}
    shapes = {role: find_shape(name, f"{role}.model") for role, name in models.items()}
    memory, per_node = config.memory, min(gpus, per_node)
    hardware = Hardware(
        gpus,
        per_node,
        device_bytes=(memory.gpu_gib or _GPU_GIB) * GIB,
        host_bytes=(memory.host_gib or _HOST_GIB_PER_GPU * per_node) * GIB,
        value_bytes=4 if config.run.dtype == "float32" else 2,
        paged_cache=config.engine.kind != "torch",
        repeats_keys=repeats_keys("varlen" if config.run.attention == "auto" else config.run.attention),
    )
    found = make_plan(config, shapes, hardware)
    advice = [] if found.fits else remedies(config, shapes, hardware)
    figures = {
        "fits": found.fits,
        "peak_gib": round(found.peak / GIB, 2),
        "host_gib": round(found.host / GIB, 2),
        "phases_gib": {name: round(size / GIB, 2) for name, size in found.phases.items()},
        "settings": found.settings,
        "step_seconds": {role: round(seconds, 1) for role, seconds in found.seconds.items()},
        "gpu_hours": round(gpus * found.total_seconds / 3600, 1),
        "would_fit_with": advice,
        "models": models,
    }
    if as_json:
        print(json.dumps(figures))
        return
    for role, name in models.items():
        print(f"{role}: {name}" if role in named else f"{role}: not set, so taken to have the shape of {name}")
    print(f"GPUs: {gpus} of {hardware.device_bytes / GIB:g} GiB, {per_node} to a node\n\nPredicted GiB")
    for name, size in found.phases.items():
        print(f"  {'GPU: ' + name:40}{size / GIB:7.1f}")
    print(f"  {f'host, of {hardware.host_bytes / GIB:g} a node':40}{found.host / GIB:7.1f}\n")
    if not found.fits:
        print(f"It does not fit: {shortfall(found)}.", *(f"It would fit with {each}." for each in advice), sep="\n")
        return
    print("It fits, with", *(f"  {key}={value}" for key, value in found.settings.items()), sep="\n")
    steps = " and ".join(f"{seconds:.0f} s a {role} step" for role, seconds in found.seconds.items())
    print(f"\nA rough prediction for H100s at the paper's lengths: {steps}; {figures['gpu_hours']} GPU-hours in all.")
