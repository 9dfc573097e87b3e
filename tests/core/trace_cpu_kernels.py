"""Run every CPU workload in every storage dtype, and print the matmul operators that it dispatches, with their dtypes.

`test_cpu_kernels.py` runs this in a subprocess, since oneDNN and ATen read their instruction set caps once.
"""

import re
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omnimask.bench.model_specs import SMALL, SMALL_DIFFA, Workload
from omnimask.bench.random_model import RandomModel, denoise
from omnimask.engine.engine import Engine
from omnimask.kernels import REFERENCE_BACKEND
from omnimask.kernels.cpu_features import has_int8_matmul
from omnimask.layers.quantization import HADAMARD_BLOCK_SIZE, Int8Linear
from omnimask.models import llada, sensevoice
from omnimask.models.filterbank import FEATURE_SIZE, FilterbankFrontend
from omnimask.models.projector import Projector
from omnimask.training.loss import IGNORE_INDEX, TrainableModel, TrainingExample, create_autocast

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MATMUL_OPERATOR = re.compile(r"mm|mv|dot|matmul|linear|conv|attention|einsum")


class MatmulTracer(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if MATMUL_OPERATOR.search(operator.__name__):
            dtypes = {str(argument.dtype) for argument in args if isinstance(argument, torch.Tensor)}
            print("operator", operator, *sorted(dtypes), flush=True)
        return operator(*args, **kwargs or {})


class TracedEngine(Engine):
    def _run_thread(self):
        with MatmulTracer():  # dispatch modes are thread-local
            super()._run_thread()


def run_profiles(model, transformer):
    quantize = has_int8_matmul()
    with closing(TracedEngine(transformer, REFERENCE_BACKEND, quantize=quantize)) as engine:
        for profile in ("reference", "standard", "fast"):
            denoise(engine, *model.build_request(Workload("text_answer", 40, 32, 2), profile))


def run_omni_diffusion(dtype):
    model = RandomModel(SMALL, CPU, dtype)
    run_profiles(model, model.build_transformer())


def run_diffa(dtype):
    model = RandomModel(SMALL_DIFFA, CPU, dtype)
    transformer = model.build_transformer()
    hidden_size = model.spec.backbone.hidden_size
    lora_a = torch.randn(llada.LORA_RANK, hidden_size, dtype=dtype)
    lora_b = torch.zeros(hidden_size, llada.LORA_RANK, dtype=dtype)
    llada.merge_lora(transformer, {"model.layers.0.self_attn.q_proj.weight": (lora_a, lora_b)})
    run_profiles(model, transformer)


def run_speech_encoder(dtype):
    def build_shallow_encoder():
        frontend = FilterbankFrontend(torch.zeros(FEATURE_SIZE, device=CPU), torch.ones(FEATURE_SIZE, device=CPU))
        encoder = sensevoice.SenseVoice(frontend)
        del encoder.encoder.encoders[1:], encoder.encoder.tp_encoders[1:]
        return encoder

    model = RandomModel(SMALL, CPU, dtype)
    encoder = model.build_module(build_shallow_encoder, dtype)
    projector = model.build_module(lambda: Projector(encoder.output_size, 64), dtype)
    with torch.inference_mode():
        for embeddings in encoder.encode_features([torch.randn(40, FEATURE_SIZE), torch.randn(25, FEATURE_SIZE)]):
            projector(embeddings)


def run_finetuning(dtype):
    model = RandomModel(SMALL, CPU, dtype)
    placeholder_id = model.tokenizer.audio_placeholder_token_id
    transformer = model.build_transformer()
    projector = model.build_module(lambda: Projector(32, 64), dtype)
    trainable_model = TrainableModel(transformer, projector, placeholder_id)
    if find_spec("peft"):
        from peft import LoraConfig, LoraModel

        lora_config = LoraConfig(r=4, target_modules=r"transformer\..*_proj|projector\.mlp\.[02]")
        LoraModel(trainable_model, lora_config, "default")
        for weight in trainable_model.parameters():
            weight.data = weight.data.float() if weight.requires_grad else weight.data
    for module in (transformer.model.embed_tokens, transformer.lm_head):  # as when the vocabulary is extended
        module.requires_grad_()
    example = TrainingExample([placeholder_id] * 8 + [1] * 32, [IGNORE_INDEX] * 8 + [2] * 32, [torch.randn(8, 32)])
    with create_autocast(CPU):
        loss = trainable_model.compute_loss([example, replace(example, weight=2)])
    loss.backward()


def measure_int8_error():
    """Return the relative error in the worst case for saturation: all rotated weights and inputs are maximal."""
    row = (torch.arange(3_584) % HADAMARD_BLOCK_SIZE == 0).float()
    quantized_linear = Int8Linear(row.repeat(512, 1), None)
    outputs = torch.cat([quantized_linear(row.repeat(row_count, 1)) for row_count in (1, 8, 78)])
    return (outputs / row.sum() - 1).abs().max().item()


WORKLOADS = (run_omni_diffusion, run_diffa, run_speech_encoder, run_finetuning)

if __name__ == "__main__":
    if has_int8_matmul():
        print("int8_error", measure_int8_error())
    for workload in WORKLOADS:
        for dtype in DTYPES:
            print("case", workload.__name__, dtype, flush=True)
            with MatmulTracer():
                workload(dtype)
