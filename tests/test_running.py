"""Long runs, other threads and other processes change no result."""

import copy
import gc
import hashlib
import itertools
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from diffusers import StableDiffusionImg2ImgPipeline, UNet2DConditionModel
from support import GRAPHED, assert_engines_did_the_work, builtin, draw, psnr, random_lora
from tiny import Tiny

import demo_pipeline
from demo_pipeline import Engine, PipelineError, accelerate, status

MEGABYTE = 2**20
# Three kinds of call, which all the tests share so that there are only three engines to build.
SHAPES = USUAL, TALL, PAIR = {}, {"height": 96, "width": 64}, {"num_images_per_prompt": 2}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def small(device):
    """The builtin pipeline, with a seeded UNet that is quick to build."""
    pipe = builtin(torch.float32 if device == "cpu" else torch.float16, device)
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [64]}
    unet = UNet2DConditionModel.from_config(pipe.unet.config, **blocks, sample_size=8)
    pipe.unet = unet.eval().to(device).type(pipe.dtype)
    return pipe


def quickly(pipe, folders, **options):
    usual = GRAPHED | {"device": pipe.device, "placement": "engine", "torch_fallback": "clip,vae,vae_encoder"}
    return accelerate(pipe, **usual | folders | options)


def set_lora(pipe, weights, name="style"):
    pipe.unload_lora_weights()
    if weights:
        pipe.load_lora_weights(dict(weights), adapter_name=name)


def churn(device):
    """Hand back what is cached, then fill blocks of many sizes with NaN, for a graph that reads freed memory."""
    gc.collect(0)
    torch.cuda.empty_cache()
    blocks = [torch.full((4**power,), torch.nan, device=device) for power in range(3, 11) for _ in range(4)]
    return blocks[::2]


def test_after_capture_a_new_image_size_batch_or_lora_gives_the_graph_off_result(shared, device):
    pipes = graphed, ungraphed, _ = [StableDiffusionImg2ImgPipeline(**small(device).components) for _ in range(3)]
    quickly(graphed, shared)
    quickly(ungraphed, shared, use_cuda_graph=False)
    pictures = torch.rand(2, 1, 3, 96, 64, generator=torch.Generator().manual_seed(0))
    first, second = pictures[..., :64, :]
    loras = [random_lora(small("cpu"), seed) for seed in (1, 2)]
    changes = [(first, None, {}), (second, None, {}), (pictures[0], None, {}), (first, None, PAIR)]
    changes += [(first, loras[0], {}), (first, loras[1], {}), (first, loras[1], PAIR)]
    images, litter = [], []
    for picture, lora, settings in [*changes, changes[0]]:
        results = []
        for pipe in pipes:
            set_lora(pipe, lora)
            litter = [*litter[-1:], churn(device)]
            results.append(draw(pipe, image=picture, steps=6, strength=0.5, **settings))
        np.testing.assert_array_equal(results[0], results[1])
        assert psnr(results[0], results[2]) > (50 if device == "cpu" else 30)
        images.append(results[0].tobytes())
    assert images[-1] == images[0]
    assert len(set(images)) == len(changes)
    assert_engines_did_the_work(graphed, "unet")
    assert (status(graphed)["unet"].engine.replays > 0) == (device == "cuda")
    assert status(ungraphed)["unet"].engine.replays == 0


def test_two_threads_on_one_pipeline_get_their_own_results(shared, device):
    calls = [{"seed": seed, "steps": 2 + seed % 3} | (PAIR if seed % 2 else USUAL) for seed in range(8)]
    pipe = quickly(small(device), shared)
    with ThreadPoolExecutor(2) as pool:  # from the very first call, so loading and capture meet the other thread too
        images = list(pool.map(lambda call: draw(pipe, **call), calls))
    for image, call in zip(images, calls, strict=True):
        np.testing.assert_array_equal(image, draw(pipe, **call))
    assert_engines_did_the_work(pipe, "unet")


def tiny(device, folders):
    torch.manual_seed(0)
    plain = Tiny().eval().requires_grad_(False).to(device)
    return plain, accelerate(copy.deepcopy(plain), device=device, placement="engine", **GRAPHED, **folders)


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None)


def test_threads_with_their_own_streams_share_one_module(shared, device):
    def follow(start):
        with own_stream(device):
            values = torch.full((1, 8), start, device=device)
            return torch.cat([model(values + step / 100) for step in range(100)]).cpu()

    _, model = tiny(device, shared)
    starts = [-2.0, -1.0, 0.0, 1.0]
    expected = list(map(follow, starts))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(follow, starts)), expected, rtol=0, atol=0)
    assert status(model)["module"].engine_calls == 800


def test_capture_while_other_threads_use_the_device(shared, device):
    def keep_busy(stream):
        with stream:
            for rounds in itertools.count():
                size = 16 + rounds % 200  # so that the allocator has work
                ones = torch.rand(size, size, device=device).fill_(1)
                assert (ones @ ones)[0, 0].item() == size
                if done.wait(0.0001):
                    return rounds

    done, inputs = threading.Event(), torch.randn(4, 1, 8, device=device)
    tiny(device, shared)[1](inputs[0])
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(keep_busy, stream) for stream in (torch.cuda.stream(None), own_stream(device))]
        try:
            for _ in range(10):
                plain, model = tiny(device, shared)
                torch.testing.assert_close([*map(model, inputs)], [*map(plain, inputs)], rtol=0, atol=1e-2)
                assert status(model)["module"].engine_calls == len(inputs)
                assert (status(model)["module"].engine.replays > 0) == (device == "cuda")
        finally:
            done.set()
        assert all(other.result() > 0 for other in others)


def test_no_source_names_device_zero():
    zero = re.compile(
        r"""cuda:0|\.cuda\(0?\)|device=0|"cuda", 0|(SetDevice",|SetDevice\(|set_device\(|cuda\.\w+\() ?0\b"""
    )
    sources = list(Path(demo_pipeline.__file__).parent.rglob("*.py"))
    assert len(sources) > 50
    assert [f"{path.name}: {match[0]}" for path in sources for match in zero.finditer(path.read_text("utf-8"))] == []


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu_works_and_the_current_one_stays(shared):
    plain, model = tiny("cuda:1", shared)
    inputs = torch.randn(4, 1, 8, device="cuda:1")
    torch.testing.assert_close([*map(model, inputs)], [*map(plain, inputs)], rtol=0, atol=1e-2)
    assert (status(model)["module"].engine.device.index, torch.cuda.current_device()) == (1, 0)


def footprint():
    """Of this process alone, whatever else is on the card."""
    gc.collect()
    objects = gc.get_objects()
    return {
        "engines": sum(type(each) is Engine for each in objects),
        "objects": len(objects),
        "host": psutil.Process().memory_info().rss / MEGABYTE,
        "allocated": torch.cuda.memory_allocated() / MEGABYTE,
        "reserved": torch.cuda.memory_reserved() / MEGABYTE,
    }


def test_memory_is_flat_over_500_generations(shared, device):
    pipe, footprints = quickly(small(device), shared), []
    loras = [None, *(random_lora(small("cpu"), seed, rank) for seed, rank in ((1, 4), (2, 8), (3, 4)))]
    for number in range(500):
        if number % 25 == 0:
            set_lora(pipe, loras[number // 25 % 4], name=f"style{number}")
        draw(pipe, seed=number, steps=1, output_type="latent" if number % 5 else "pil", **SHAPES[number % 25 % 3])
        if number % 100 == 99:
            footprints.append(footprint())
    growth = {name: footprints[-1][name] - amount for name, amount in footprints[0].items()}
    limits = {"engines": 0, "objects": 400, "host": 32, "allocated": 0.1, "reserved": 4}
    assert all(growth[name] <= limit for name, limit in limits.items()), footprints
    assert_engines_did_the_work(pipe, "unet")


def picture_digest(device, **folders):
    pipe = quickly(small(device), folders)
    pixels = draw(pipe, seed=3)
    assert_engines_did_the_work(pipe, "unet")
    return f"{status(pipe)['unet'].engine.folder.name} {hashlib.sha256(pixels.tobytes()).hexdigest()}"


def test_another_process_gives_the_same_bytes(shared, device):
    folders = {name: str(path) for name, path in shared.items()}
    places = [str(Path(__file__).parent), str(Path(demo_pipeline.__file__).parents[1])]
    code = f"""
import sys; sys.path[:0] = {places}
import torch; torch.set_num_threads({torch.get_num_threads()})
import test_running; print(test_running.picture_digest({device!r}, **{folders}))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as other:
        assert picture_digest(device, **shared) == other.communicate()[0].splitlines()[-1]


@pytest.mark.gpu
def test_out_of_memory_names_what_to_lower_and_the_process_goes_on(shared):
    pipe = quickly(small("cuda"), shared)
    expected, total = draw(pipe), torch.cuda.mem_get_info()[1]
    # A limit on this process, so that nothing else on the card runs short.
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 128 * MEGABYTE) / total)
    try:
        with pytest.raises(PipelineError, match=r"ran out of memory.*batch.*height"):
            draw(pipe, height=2048, width=2048, num_images_per_prompt=64)
        np.testing.assert_array_equal(draw(pipe), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert status(pipe)["unet"].runs_on.startswith("tensorrt")
