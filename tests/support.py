import numpy as np
import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict

from demo_pipeline import status
from demo_pipeline.builtin import MODEL_DIR

CPU = {"backend": "onnxruntime"}
GRAPHED = {"build_static_batch": True, "use_cuda_graph": True}


def builtin(dtype=torch.float32, device="cpu"):
    pipe = DiffusionPipeline.from_pretrained(MODEL_DIR, dtype=dtype).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, prompt="a red circle", seed=0, steps=4, **settings):
    generator = torch.Generator().manual_seed(seed)
    output = pipe(prompt, **{"num_inference_steps": steps, "generator": generator, "output_type": "np"} | settings)
    return output and output.images


def psnr(first, second):
    assert first.shape == second.shape
    error = np.mean((np.float64(first) - np.float64(second)) ** 2)
    return -10 * np.log10(error) if error else np.inf


def assert_engines_did_the_work(pipe, *names):
    statuses = status(pipe)
    assert {name: each.reason for name, each in statuses.items() if each.pytorch_calls} == {}
    assert {name for name, each in statuses.items() if each.engine_calls} >= set(names or ("clip", "unet", "vae"))


def builds(log):
    """The builds and exports logged since the last look."""
    messages = [message for message in log.messages if message.startswith(("building", "exporting"))]
    log.clear()
    return messages


def random_lora(pipe, seed, rank=4, strength=0.1):
    """In PEFT's layout, for the UNet and the text encoder of a pipeline that is then left as it was."""
    torch.manual_seed(seed)
    targets = {"unet": ["to_q", "to_v", "to_out.0", "conv1"], "text_encoder": ["q_proj", "fc1"]}
    weights = {}
    for name, modules in targets.items():
        model = getattr(pipe, name)
        model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=modules))
        for key, value in get_peft_model_state_dict(model).items():
            weights[f"{name}.{key}"] = strength * torch.randn(value.shape)
    pipe.unload_lora_weights()
    return weights
