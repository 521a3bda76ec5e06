"""The scripts, as a user runs them."""

import io
import json
import re
import signal
import threading
import time

import imageio.v3 as imageio
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from families import controlnet, make, mask, picture
from PIL import Image
from safetensors.torch import save_file
from single_file import save_single_file
from support import builtin, psnr, random_lora

from demo_pipeline.builtin import MODEL_DIR
from demo_pipeline.cli import compare, comparison, save
from demo_pipeline.cli.arguments import call_arguments
from demo_pipeline.cli.flags import make_parser
from demo_pipeline.cli.main import main
from demo_pipeline.cli.save import SETTINGS_CHUNK
from demo_pipeline.models import PRESETS

EAGER = ("--torch-inference", "eager")


@pytest.fixture
def cli(shared, tmp_path):
    def run(*flags, task="txt2img", to="out", model="builtin", device=("--device", "cpu")):
        folders = [
            "--onnx-dir",
            shared["onnx_dir"],
            "--engine-dir",
            shared["engine_dir"],
            "--output-dir",
            tmp_path / to,
        ]
        usual = ["--model", model, "--seed", 0, "--denoising-steps", 4, "--num-warmup-runs", 0, *device, *folders]
        main(task, [str(flag) for flag in (*usual, "--batch-count", 1, *flags)])
        return sorted((tmp_path / to).glob("*"))

    return run


def pixels(path):
    return np.asarray(Image.open(path)) / 255


def refusal(run, capsys, status):
    with pytest.raises(SystemExit) as stop:
        run()
    assert stop.value.code == status
    return capsys.readouterr().err


def test_the_main_job(cli, capsys):
    [path] = cli("a red circle", "--build-static-batch", "--use-cuda-graph")
    printed = capsys.readouterr()
    assert path.name == "txt2img-a_red_circ-0-1-1000-ort.png"
    assert printed.err.count("ONNX Runtime") == 1
    rows = r"Module.*Latency.*clip .* ms.*unet x 4 .* ms.*vae .* ms.*Pipeline.*Throughput: [\d.]+ image/s\n"
    assert re.search(rows + re.escape(f"Saving image 1 / 1 to: {path}"), printed.out, re.DOTALL)
    settings = json.loads(Image.open(path).info[SETTINGS_CHUNK])
    assert settings.items() >= {"prompt": "a red circle", "seed": 0, "num_inference_steps": 4, "width": 128}.items()
    again = cli("a red circle", "--build-static-batch")
    assert [each.name[-12:] for each in again] == ["1000-ort.png", "1001-ort.png"]


def test_image_i_uses_seed_plus_i_whatever_the_batching(cli):
    batched = cli("--batch-size", 3, "--num-warmup-runs", 2, to="a")
    single = cli("--batch-count", 3, *EAGER, to="b")
    [last] = cli("--seed", 2, to="c")
    assert all(psnr(pixels(a), pixels(b)) > 50 for a, b in zip(batched, single, strict=True))
    assert psnr(pixels(last), pixels(batched[2])) > 50 > psnr(pixels(last), pixels(batched[1]))


def test_prompts_stay_text_and_the_token_stays_secret(cli, tmp_path, capsys):
    prompts = ["../../etc/x", 'say "hi"\nthere', "🟥 carré", ""]
    paths = cli(*prompts, "--hf-token", "hf_secret", "-v", *EAGER)
    assert {json.loads(Image.open(path).info[SETTINGS_CHUNK])["prompt"] for path in paths} == set(prompts)
    assert {path.parent for path in paths} == {tmp_path / "out"}
    assert "hf_secret" not in "".join(capsys.readouterr()) + str([path.read_bytes() for path in paths])


def test_a_terminal_that_lacks_a_prompts_letters_loses_no_image(cli, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert len(cli("赤い円", "--batch-count", 2, *EAGER)) == 2


def test_a_prompt_may_look_like_a_flag(cli):
    [path] = cli(*EAGER, "--", "--red")
    assert json.loads(Image.open(path).info[SETTINGS_CHUNK])["prompt"] == "--red"


def test_ctrl_c_keeps_the_finished_images(cli, tmp_path, monkeypatch, capsys):
    encode = save.encode_png

    def interrupting(image, settings):
        if settings["index"] == 3:  # the second batch is drawn, and none of it is saved yet
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return encode(image, settings)

    monkeypatch.setattr(save, "encode_png", interrupting)
    refusal(lambda: cli("--batch-size", 2, "--batch-count", 3, *EAGER), capsys, 130)
    assert [pixels(path).shape for path in (tmp_path / "out").iterdir()] == [(128, 128, 3)] * 4


@pytest.mark.parametrize(("flags", "images"), [([], 1), (["--onnx-export-only"], 0), (["--build-only"], 0)])
def test_a_failed_export_names_the_component_and_the_first_error(cli, tmp_path, monkeypatch, capsys, flags, images):
    def failing(*_, **__):
        raise RuntimeError("pages of advice") from NotImplementedError("no ONNX function for aten.odd\nand a trace")

    monkeypatch.setattr(torch.onnx, "export", failing)
    empty = ["--onnx-dir", tmp_path / "onnx", "--engine-dir", tmp_path / "engines"]
    message = refusal(
        lambda: cli(*flags, *empty, "--backend", "onnxruntime", "--torch-fallback", "unet,vae"), capsys, 1
    )
    assert re.search(r"^error: clip: export failed: no ONNX function for aten.odd$", message, re.MULTILINE)
    assert len(list(tmp_path.glob("out/*.png"))) == images


def test_a_failed_build_names_the_component_and_the_first_error(cli, tmp_path, monkeypatch, capsys):
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda _, *args, **kwargs: session(b"junk", *args, **kwargs))
    message = refusal(lambda: cli("--engine-dir", tmp_path / "engines", "--torch-fallback", "unet,vae"), capsys, 1)
    assert re.search(r"^error: clip: .*INVALID_PROTOBUF", message, re.MULTILINE)


def test_compare(cli, tmp_path, capsys):
    def compared(*folders):
        with pytest.raises(SystemExit) as stop:
            compare.main([str(tmp_path / folder) for folder in folders])
        return bool(stop.value.code), capsys.readouterr().out

    cli("--batch-size", 2, to="a")
    [twin] = cli(*EAGER, to="b")
    failed, report = compared("a", "b")
    assert not failed
    assert re.search(r"PSNR.*SSIM.*largest difference.*Unpaired: \S+-1-2-.*Timing.*unet x 4", report, re.DOTALL)
    assert Image.open(tmp_path / "b/comparison-1000.png").width == 3 * comparison.TILE

    Image.open(twin).rotate(90).save(twin)
    assert compared("a", "b")[0]
    cli("a red circle on blue", *EAGER, to="c")  # the same first ten characters
    failed, report = compared("a", "c")
    assert failed
    assert "PSNR" not in report


@pytest.mark.parametrize("opset", [18, 23])
def test_exported_files_run_in_plain_onnx_runtime(cli, tmp_path, opset):
    folder = tmp_path / "exported [é]"
    assert not cli("--onnx-export-only", "--onnx-dir", folder, "--onnx-opset", opset, "--build-static-batch")
    pipe, latents = builtin(), torch.randn(2, 4, 16, 16)
    calls = {
        "clip": (pipe.text_encoder, {"input_ids": torch.randint(200, (1, 77))}),
        "unet": (
            pipe.unet,
            {"sample": latents, "timestep": torch.tensor(5.0), "encoder_hidden_states": torch.randn(2, 77, 64)},
        ),
        "vae": (pipe.vae.decode, {"z": latents[:1]}),
    }
    for name, (function, feed) in calls.items():
        [path] = folder.glob(f"{name}-*/*.onnx")
        onnx.checker.check_model(path, full_check=True)
        assert onnx.load(path).opset_import[0].version == opset
        result = onnxruntime.InferenceSession(path).run(None, {key: value.numpy() for key, value in feed.items()})
        np.testing.assert_allclose(result[0], function(**feed)[0].detach(), atol=2e-3)


@pytest.mark.parametrize(
    ("flags", "is_cut"),
    [
        ([], False),
        (["--build-static-batch", "--placement", "pytorch"], True),
        (["--build-dynamic-shape", "--min-image-size", 64, "--placement", "pytorch"], True),
        (["--build-static-batch", "--weights", "baked"], False),
    ],
)
def test_build_only_makes_real_plans_with_no_gpu(cli, tmp_path, flags, is_cut):
    pytest.importorskip("tensorrt_rtx")
    assert not cli("--build-only", "--engine-dir", tmp_path / "engines", *flags)
    [folder] = (tmp_path / "engines").glob("unet-*")
    manifest = json.loads((folder / "manifest.json").read_text())
    plans = [step["plan"] for step in manifest["program"]["steps"] if step["plan"]]
    assert manifest["key"]["asked"] is None
    assert (len(plans) > len(set(plans)) > 1) if is_cut else len(plans) == 1
    assert bool(manifest["program"]["weights"]) == ("baked" not in flags)
    assert all((folder / plan).read_bytes().startswith(b"vtrt") for plan in plans)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_tensorrt_without_a_gpu_fails_clearly(cli, capsys):
    assert "needs an NVIDIA GPU" in refusal(lambda: cli("--backend", "tensorrt-rtx", device=()), capsys, 1)


def test_a_model_that_cannot_be_fetched_suggests_the_builtin_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    flags = ["--framework-model-dir", str(tmp_path), "--output-dir", str(tmp_path)]
    message = refusal(lambda: main("txt2img", flags), capsys, 1)
    assert "CompVis/stable-diffusion-v1-4" in message
    assert "--model builtin" in message


def test_a_checkpoints_own_code_never_runs(cli, tmp_path, capsys):
    folder = tmp_path / "model"
    builtin().save_pretrained(folder)
    (folder / "unet/custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    index = json.loads((folder / "model_index.json").read_text())
    for change in ({"unet": ["custom", "Model"]}, {"_class_name": ["custom", "Pipeline"]}):
        (folder / "model_index.json").write_text(json.dumps(index | change))
        refusal(lambda: cli(model=folder), capsys, 1)
    assert not (tmp_path / "ran").exists()


def test_one_safetensors_file(cli, tmp_path):
    save_single_file(builtin(), tmp_path / "all.safetensors")
    [single] = cli("--model-config", MODEL_DIR, model=tmp_path / "all.safetensors", to="a")
    [folder] = cli(to="b")
    assert psnr(pixels(single), pixels(folder)) > 50


def test_lora_flags_match_diffusers_and_build_nothing(cli, tmp_path, capsys):
    pipe = builtin()
    for name, seed in (("a", 1), ("b", 2)):
        save_file(random_lora(pipe, seed), tmp_path / f"{name}.safetensors")
    [base] = cli(to="base")
    capsys.readouterr()
    files = [tmp_path / f"{name}.safetensors" for name in "ab"]
    [path] = cli("--lora-path", *files, "--lora-weight", 1, 0.5, "--lora-scale", 0.8)
    assert "building" not in capsys.readouterr().err
    for file in files:
        pipe.load_lora_weights(file, adapter_name=file.stem)
    pipe.set_adapters(["a", "b"], [0.8, 0.4])
    [expected] = pipe("a red circle", num_inference_steps=4, generator=torch.Generator().manual_seed(0)).images
    assert psnr(pixels(path), np.asarray(expected) / 255) > 50 > psnr(pixels(path), pixels(base))


@pytest.mark.parametrize("task", ["img2img", "inpaint", "controlnet"])
def test_tasks_with_input_images(cli, tmp_path, task):
    picture(100).save(source := tmp_path / "in.png")
    mask(100).save(tmp_path / "mask.png")
    model = tmp_path / "model"
    pipe = make("sd1").pipe
    pipe.save_pretrained(model)
    controlnet(pipe.unet).save_pretrained(net := tmp_path / "net")
    flags = {
        "img2img": ["--input-image", source, "--image-strength", 0.5],
        "inpaint": ["--input-image", source, "--mask-image", tmp_path / "mask.png"],
        "controlnet": ["--input-image", source, source, "--controlnet-type", net, net, "--controlnet-scale", 0.5, 0.2],
    }[task]
    ours, theirs = (
        cli(*flags, *more, "--batch-size", 2, task=task, model=model, to=to) for to, more in (("a", ()), ("b", EAGER))
    )
    assert pixels(ours[1]).shape == (32, 32, 3)
    assert psnr(pixels(ours[1]), pixels(theirs[1])) > 50


@pytest.mark.parametrize(
    ("family", "task", "flags"),
    [
        ("sdxl", "txt2img", "--enable-refiner --refiner-model refiner --image-strength 0.5 --prompt2 circle"),
        ("sdxl", "controlnet", "--control-image in.png --controlnet-type net --controlnet-scale 0.5"),
        ("sd3", "txt2img", "--shift 2 --cfg-scale 3 --max_sequence_length 24"),
        ("sd3", "img2img", "--input-image in.png --denoising-percentage 0.6"),
        ("flux", "inpaint", "--input-image in.png --mask-image in.png"),
        ("flux-control", "img2img", "--control-image in.png"),
        ("cascade", "txt2img", "--prior-denoising-steps 2 --prior-guidance-scale 3 --decoder-guidance-scale 0"),
        ("ddim", "txt2img", "--batch-size 2 --denoising-steps 2"),
        ("svd", "img2vid", "--input-image in.png --min-guidance-scale 1 --max-guidance-scale 2 --fps 6 --num-frames 5"),
        ("wan", "txt2vid", "--num-frames 5 --guidance-scale-2 3 --boundary-ratio 0.8 --shift 5 --video-format gif"),
    ],
)
def test_each_familys_flags_reach_its_pipeline(cli, tmp_path, monkeypatch, family, task, flags):
    monkeypatch.chdir(tmp_path)
    picture().save("in.png")
    pipe = make(family).pipe
    pipe.save_pretrained("model")
    if family == "cascade":  # diffusers saves this entry under a name that it cannot load; the hub's is this one
        index = json.loads((path := tmp_path / "model/model_index.json").read_text())
        path.write_text(json.dumps(index | {"vqgan": ["wuerstchen", "PaellaVQModel"]}))
    if family == "sdxl":
        make("sdxl-refiner").pipe.save_pretrained("refiner")
        controlnet(pipe.unet).save_pretrained("net")
    side = {"cascade": 128, "ddim": None}.get(family, 32)
    size = ["--height", side, "--width", side] if side else []
    path, *_ = cli(*size, *flags.split(), *EAGER, task=task, model="model")
    assert path.name.startswith(task)
    assert len(list(imageio.imiter(path))) == (5 if task.endswith("vid") else 1)


def test_odd_sizes_and_forms_of_image_and_mask_give_the_size_asked_for(cli, tmp_path):
    picture().resize((101, 67)).convert("CMYK").save(tmp_path / "in.jpg")
    mask(50).resize((203, 133)).convert("1").save(tmp_path / "mask.png")
    files = ["--input-image", tmp_path / "in.jpg", "--mask-image", tmp_path / "mask.png"]
    [path] = cli(*files, "--width", 104, "--height", 72, *EAGER, task="inpaint")
    assert pixels(path).shape == (72, 104, 3)


def test_kontext_keeps_the_size_asked_for():
    args = make_parser("img2img").parse_args(["--kontext-image", "in.png", "--height", "32", "--width", "48"])
    family = make("flux-kontext")
    arguments = call_arguments(family.pipe, args, PRESETS["flux.1-kontext-dev"], {"kontext_image": picture()})
    assert family.pipe(**arguments | {"num_inference_steps": 1}, _auto_resize=False).images[0].size == (48, 32)


def test_a_flag_with_no_place_in_the_pipeline_is_refused(cli, capsys):
    assert "StableDiffusionPipeline takes no --prompt2" in refusal(lambda: cli("--prompt2", "x"), capsys, 2)
    assert "cannot do txt2vid" in refusal(lambda: cli(task="txt2vid"), capsys, 2)
    assert "no component unit" in refusal(lambda: cli("--torch-fallback", "unit"), capsys, 2)


@pytest.mark.gpu
def test_the_main_job_on_the_gpu(cli):
    [graphed] = cli("--build-static-batch", "--use-cuda-graph", "--denoising-steps", 30, device=(), to="a")
    [eager] = cli(*EAGER, "--denoising-steps", 30, device=(), to="b")
    assert graphed.name.endswith("-trt.png")
    assert psnr(pixels(graphed), pixels(eager)) >= 35


@pytest.mark.gpu
def test_build_only_on_the_gpu_leaves_nothing_to_build(cli, tmp_path, capsys):
    flags = ["--build-static-batch", "--torch-fallback", "clip,unet", "--engine-dir", tmp_path / "engines"]
    assert not cli(*flags, "--build-only", device=())
    assert "building vae" in capsys.readouterr().err
    assert cli(*flags, device=())
    assert "building" not in capsys.readouterr().err
