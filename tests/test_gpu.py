"""TensorRT engines and CUDA graphs, on a real GPU."""

import copy

import diffusers
import numpy as np
import pytest
import torch
from support import GRAPHED, assert_engines_did_the_work, builds, builtin, draw, psnr

from demo_pipeline import Engine, accelerate, status
from demo_pipeline.runtime.kernels import CANDIDATES

pytestmark = pytest.mark.gpu

UNCUT = {"placement": "engine"}  # quick to build, for tests of something else


def half():
    return builtin(torch.float16, "cuda")


@pytest.mark.parametrize(
    "options", [GRAPHED, GRAPHED | {"weights": "baked"}, {}], ids=["graphed", "baked", "default flags"]
)
def test_images_are_within_35_db_of_diffusers_in_fp32(shared, options):
    pipe, exact = accelerate(half(), **options, **shared), builtin(device="cuda")
    latents = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    for prompt in ("a red circle", "a blue square on yellow", "a white ring on purple"):
        assert (
            psnr(draw(pipe, prompt, steps=30, latents=latents.half()), draw(exact, prompt, steps=30, latents=latents))
            >= 35
        )
    assert_engines_did_the_work(pipe)
    assert status(pipe)["unet"].error < 0.01


def test_after_capture_each_change_gives_the_graph_off_image(shared):
    graphed, plain = accelerate(half(), **GRAPHED, **shared), accelerate(half(), build_static_batch=True, **shared)
    seen, litter = set(), []
    for settings in ({}, {"prompt": "a blue ring"}, {"seed": 7}, {"guidance_scale": 3.0}, {"steps": 9}):
        litter.append([torch.full((size,), torch.nan, device="cuda") for size in (100, 30_000, 2_000_000)])
        image = draw(graphed, **settings)
        np.testing.assert_array_equal(image, draw(plain, **settings))
        seen.add(image.tobytes())
    assert len(seen) == 5
    assert (status(graphed)["unet"].engine.replays, status(plain)["unet"].engine.replays) == (4 * 4 + 9, 0)


@pytest.mark.parametrize(
    "scheduler", ["DDIM", "DDPM", "PNDM", "EulerDiscrete", "DPMSolverMultistep", "LMSDiscrete", "UniPCMultistep"]
)
def test_the_loop_never_waits_for_the_gpu(shared, scheduler):
    def forbid_waiting(pipe, step, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if step < 6 else "default")
        return {}

    options = GRAPHED | shared
    pipe = accelerate(half(), **options)
    pipe.scheduler = getattr(diffusers, scheduler + "Scheduler").from_config(pipe.scheduler.config, skip_prk_steps=True)
    expected, plain = draw(pipe, steps=8), accelerate(half(), disable="host_timesteps,async_scheduler", **options)
    plain.scheduler = copy.deepcopy(pipe.scheduler)
    assert psnr(expected, draw(plain, steps=8)) >= 35
    try:
        np.testing.assert_array_equal(draw(pipe, steps=8, callback_on_step_end=forbid_waiting), expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_infer_follows_the_callers_stream_and_hands_over_its_results(shared):
    pipe = accelerate(half(), **GRAPHED, **shared)
    draw(pipe)
    engine, stream = Engine(status(pipe)["vae"].engine.folder).bind(pipe.vae), torch.cuda.Stream()
    inputs = torch.randn(4, 1, 4, 16, 16, device="cuda").half()
    expected = [engine.infer({"z": latents})["output_0"] for latents in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        late = inputs.clone()
    results = [engine.infer({"z": each}, stream.cuda_stream, use_cuda_graph=True)["output_0"] for each in late]
    stream.synchronize()
    assert engine.replays == 3
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_one_dynamic_engine_serves_batches_and_odd_sizes(shared, log):
    pipe = accelerate(half(), build_dynamic_shape=True, min_image_size=64, max_image_size=704, **shared)
    first = draw(pipe)
    log.clear()
    for settings in ({"num_images_per_prompt": 3}, {"height": 520, "width": 696}, {"height": 696, "width": 520}):
        assert psnr(draw(pipe, steps=1, **settings), draw(half(), steps=1, **settings)) >= 35
    np.testing.assert_array_equal(draw(pipe), first)
    assert not builds(log)
    assert_engines_did_the_work(pipe)


def test_each_shape_keeps_its_graph_up_to_a_bound(shared, monkeypatch):
    monkeypatch.setattr("demo_pipeline.recent.LIMIT", 2)
    pipe, replays = accelerate(half(), torch_fallback="clip,unet", **UNCUT, **GRAPHED, **shared), []
    for height in (128, 64, 128, 32, 64):
        assert psnr(draw(pipe, height=height, width=128), draw(half(), height=height, width=128)) >= 35
        replays.append(status(pipe)["vae"].engine.replays)
    assert replays == [1, 1, 2, 1, 1]


def test_compiled_kernels_are_saved_reused_and_replaced(fresh):
    def run():
        pipe = accelerate(half(), torch_fallback="clip,unet", **UNCUT, **GRAPHED, **fresh)
        return draw(pipe), status(pipe)["vae"].engine.folder / "kernels.cache"

    expected, cache = run()
    written = cache.stat().st_mtime_ns
    np.testing.assert_array_equal(run()[0], expected)
    assert cache.stat().st_mtime_ns == written
    cache.write_bytes(b"from another card")
    np.testing.assert_array_equal(run()[0], expected)
    assert cache.stat().st_size > 1000


def test_plans_built_without_the_gpu_run_on_it(fresh, log):
    draw(accelerate(builtin(torch.float16), device="cpu", build_only=True, **GRAPHED, **fresh))
    log.clear()
    pipe = accelerate(half(), **GRAPHED, **fresh)
    assert psnr(draw(pipe), draw(half())) >= 35
    assert not builds(log)
    assert_engines_did_the_work(pipe)


def test_low_vram_holds_one_component_at_a_time(shared):
    def on_gpu(pipe, *_):
        seen.append([name for name in ("text_encoder", "unet", "vae") if getattr(pipe, name).device.type == "cuda"])
        return {}

    pipe, seen = accelerate(builtin(torch.float16), low_vram=True, **shared), []
    for _ in range(2):
        assert psnr(draw(pipe, callback_on_step_end=on_gpu), draw(half())) >= 35
    assert seen == [["unet"]] * 8
    assert_engines_did_the_work(pipe)


def test_moving_a_component_away_frees_its_memory(shared):
    pipe = accelerate(half(), **GRAPHED, **shared)
    expected, before = draw(pipe), torch.cuda.memory_allocated()
    pipe.unet.to("cpu")
    assert before - torch.cuda.memory_allocated() >= sum(each.nbytes for each in pipe.unet.parameters())
    pipe.unet.to("cuda")
    np.testing.assert_array_equal(draw(pipe), expected)


NORM = {"epsilon": 1e-5, "silu": 1}
SAME = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": 1, "offsets": [0, 0, 0, 24]}
HEADS = {"heads": 2, "causal": 0, "scale": 2.0}
OPERANDS = [
    ("Attention", [(2, 70, 80), (2, 77, 240), (2, 77, 240)], HEADS | {"widths": [80] * 3, "offsets": [0, 80, 160]}),
    ("Attention", [(1, 3, 256), (1, 384, 256), (1, 384, 256)], HEADS | {"widths": [256] * 3, "offsets": [0] * 3}),
    ("Convolution", [(3, 72, 5, 11), (88, 72, 3, 3), (88,), (3, 200)], SAME),
    ("Convolution", [(2, 24, 65, 87), (328, 24, 3, 3), (328,), (2, 328, 65, 87)], SAME),
    ("Convolution", [(1, 72, 1, 9), (16, 72, 1, 1)], SAME | {"padding": [0, 0]}),
    ("Convolution", [(2, 8, 1, 1), (8, 8, 3, 3), (8,)], SAME),
    ("GroupNorm", [(2, 320, 65, 87), (320,), (320,)], NORM | {"groups": 32}),
    ("GroupNorm", [(1, 30, 5, 5), (30,), (30,)], NORM | {"groups": 3}),
    ("GroupNorm", [(3, 512, 200, 9), (512,), (512,)], NORM | {"groups": 2}),
    ("GatedLinear", [(3, 77, 200), (176, 200), (176,)], {}),
    ("Rotary", [(2, 33, 9 * 24), (24,), (1, 33, 1, 24), (1, 33, 1, 24)], {"epsilon": 1e-6}),
    ("UpsampledConvolution", [(2, 72, 5, 7), (80, 72, 3, 3)], SAME),
    ("UpsampledConvolution", [(1, 16, 33, 50), (80, 16, 3, 3), (80,), (1, 80, 66, 100)], SAME),
]


@pytest.mark.parametrize(("kind", "shapes", "settings"), OPERANDS)
def test_each_kernel_matches_pytorchs_at_awkward_sizes(kind, shapes, settings):
    torch.manual_seed(0)
    first, *rest = (torch.randn(shape, device="cuda") for shape in shapes)
    inputs = [each.half() for each in (first + 30 * (kind == "GroupNorm"), *(each / 8 for each in rest))]
    plain, *others = CANDIDATES[kind].values()
    expected = plain(*(each.float() for each in inputs), **settings)
    for kernel in others:
        torch.testing.assert_close(kernel(*inputs, **settings).float(), expected, atol=2e-2, rtol=2e-3)


def test_compiling_ahead_launches_nothing_and_leaves_the_kernel_ready():
    from demo_pipeline.runtime.triton_kernels.epilogue import epilogue
    from demo_pipeline.runtime.triton_kernels.launching import only_compiling

    maps, bias = torch.zeros(1, 7, 1, 1, device="cuda"), torch.ones(7, device="cuda")
    with only_compiling(maps.device):
        epilogue(maps, bias)
    assert not maps.any()
    assert epilogue(maps, bias).flatten().equal(bias)
