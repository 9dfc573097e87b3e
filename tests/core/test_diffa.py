"""DIFFA-2's components, compared with the authors' outputs on synthetic weights."""

import itertools
import json
import math
import wave
from concurrent.futures import wait
from random import Random

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from omnimask.bench import model_specs
from omnimask.bench.baseline import Baseline
from omnimask.checkpoint.weights import build_meta_module, read_json, read_torch_file
from omnimask.engine.request import Canvas, InputEmbeddings, MaskedPosition, StopCondition
from omnimask.engine.sampling_params import SamplingParams
from omnimask.errors import InputError
from omnimask.models import diffa, llada
from omnimask.models.transformer import Transformer
from omnimask.tasks.chat_templates import DiffaChatTemplate, Turn
from omnimask.tokenizers.text import LladaTokenizer
from omnimask.workers.outputs import AudioEmbeddings
from tests.support.goldens import DEVICE
from tests.support.synthetic_diffa import CONTROL_TOKENS, DIFFA_GOLDENS
from tests.support.synthetic_omni_diffusion import read_manifest

GOLDEN = {name: torch.from_numpy(array).to(DEVICE) for name, array in np.load(DIFFA_GOLDENS / "goldens.npz").items()}
CASES = {case["name"]: case for case in json.loads((DIFFA_GOLDENS / "trajectories.json").read_text())["cases"]}
RELEASED_CONFIG = json.loads((DIFFA_GOLDENS / "released-config.json").read_text())
EOS_TOKEN_ID = 254
MASK_TOKEN_ID = 255
ACOUSTIC_EMBEDDING_COUNT = 64
SMALL_HIDDEN_SIZE = 64  # the hidden size of the small synthetic backbone


def read_clip(filename):
    with wave.open(str(DIFFA_GOLDENS / filename)) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return torch.tensor(pcm / 32768).float().to(DEVICE)


def assert_matches_golden(key, actual, tolerance=1e-3):
    torch.testing.assert_close(actual, GOLDEN[key], atol=tolerance, rtol=0)


def load_llada(small_diffa, lora_path=None):
    transformer = llada.load_transformer(small_diffa / "backbone", DEVICE, torch.float32)
    if lora_path:
        llada.merge_lora(transformer, llada.read_lora(lora_path, transformer.config))
    return transformer


def compute_logits(transformer, token_ids, input_embeddings=None):
    embeddings = transformer.embed_tokens(torch.as_tensor(token_ids, device=DEVICE).long())
    if input_embeddings:
        embeddings[input_embeddings.positions] = input_embeddings.embeddings
    metadata = transformer.build_attention_metadata([len(token_ids)])
    return transformer.lm_head(transformer(embeddings, metadata, torch.arange(len(token_ids)).to(DEVICE)))


@pytest.fixture(scope="module")
def adapter_weights_path(small_diffa):
    return small_diffa / "model/pytorch_model.bin"


@pytest.fixture(scope="module")
def transformer(small_diffa, adapter_weights_path):
    return load_llada(small_diffa, adapter_weights_path)


@pytest.fixture(scope="module")
def encoder(small_diffa, adapter_weights_path):
    directory = small_diffa / "speech-encoder"
    config = diffa.parse_whisper_config(read_json(directory / "config.json"))
    whisper = diffa.load_whisper(config, directory / "model.safetensors", DEVICE)
    return diffa.AudioEncoder(whisper, diffa.load_adapters(adapter_weights_path, config, SMALL_HIDDEN_SIZE, DEVICE))


@pytest.fixture(scope="module")
def clip_embeddings(encoder):
    filenames = ("a.wav", "b.wav")
    return dict(zip(filenames, encoder([read_clip(filename) for filename in filenames]), strict=True))


@pytest.fixture(scope="module")
def tokenizer(small_diffa):
    return LladaTokenizer.load(small_diffa / "backbone")


@pytest.fixture(scope="module")
def chat_template(tokenizer):
    return DiffaChatTemplate(tokenizer)


@pytest.fixture(scope="module")
def build_request(clip_embeddings, adapter_weights_path):
    """A function that converts a case of `trajectories.json` to the engine's canvas and sampling parameters."""

    def convert_case(case, on_step=None):
        embeddings = clip_embeddings[case["audio"]]
        if case["layout"] == "stage1":
            learned_prompts = read_torch_file(adapter_weights_path)["trainable_prompts.weight"].to(DEVICE)
            embeddings = torch.cat([learned_prompts, embeddings[ACOUSTIC_EMBEDDING_COUNT:]])
        audio_index = case["audio_at"]
        prompt = list(case["prompt_ids"])
        prompt[audio_index:audio_index] = [EOS_TOKEN_ID] * len(embeddings)
        input_embeddings = InputEmbeddings(list(range(audio_index, audio_index + len(embeddings))), embeddings)

        guidance_fields = {}
        if "guidance" in case:
            guidance_fields["negative_prompt"] = [MASK_TOKEN_ID] * len(prompt)
            guidance_fields["negative_input_embeddings"] = input_embeddings
        canvas = Canvas(
            prompt,
            [MaskedPosition()] * case["length"],
            input_embeddings,
            stop_condition=None if case["rule"] == "standard" else StopCondition(frozenset({EOS_TOKEN_ID})),
            on_step=on_step,
            **guidance_fields,
        )
        params = SamplingParams(
            steps=case.get("steps", case["length"]),
            order="probability",
            fill_schedule="even",
            block_size=case["block_length"],
            **{name: case[name] for name in ("factor", "threshold", "guidance") if name in case},
        )
        return canvas, params

    return convert_case


def test_whisper_features_and_hidden_states_match_golden(encoder):
    assert_matches_golden("b_mel", encoder.compute_log_mel(read_clip("b.wav"))[0, :, :64])
    for clip_name in ("a", "b"):
        samples = read_clip(f"{clip_name}.wav")
        intermediate_states, final_states = encoder.compute_hidden_states(samples)
        assert_matches_golden(f"{clip_name}_encoder", final_states[: math.ceil(len(samples) / 320)])
    assert_matches_golden("b_taps", intermediate_states[:, ::50])


@pytest.mark.parametrize("clip_name", ["a", "b"])
def test_adapters_match_golden(clip_embeddings, clip_name):
    embeddings = clip_embeddings[f"{clip_name}.wav"]
    assert_matches_golden(f"{clip_name}_acoustic", embeddings[:ACOUSTIC_EMBEDDING_COUNT])
    assert_matches_golden(f"{clip_name}_semantic", embeddings[ACOUSTIC_EMBEDDING_COUNT:])


def test_clips_within_the_input_window_have_embeddings_and_longer_clips_are_rejected(encoder):
    hidden_states = torch.zeros(1_500, 32, device=DEVICE)
    expected_lengths = {1: 1, 960: 1, 961: 1, 2_240: 1, 2_241: 2, 16_000: 12, 480_000: 375}  # by sample count
    for sample_count, expected_length in expected_lengths.items():
        assert len(encoder.adapters.semantic_connector(hidden_states, sample_count)) == expected_length
    with pytest.raises(InputError, match="30 seconds"):
        encoder([torch.zeros(480_001)])


def test_llada_matches_golden_and_lora_merge_does_not_modify_files(small_diffa, transformer):
    assert_matches_golden("text_logits_lora", compute_logits(transformer, GOLDEN["text_ids"]), 2e-3)
    assert_matches_golden("text_logits_base", compute_logits(load_llada(small_diffa), GOLDEN["text_ids"]), 2e-3)


def test_peft_prefix_is_optional_in_lora_names(small_diffa, adapter_weights_path, tmp_path):
    tensors = read_torch_file(adapter_weights_path)
    lora_path = tmp_path / "pytorch_model.bin"
    torch.save({name.replace("base_model.model.", ""): tensor for name, tensor in tensors.items()}, lora_path)
    logits = compute_logits(load_llada(small_diffa, lora_path), GOLDEN["text_ids"])
    assert_matches_golden("text_logits_lora", logits, 2e-3)


def test_tensor_names_and_shapes_match_released_checkpoints(tmp_path):
    def read_released_shapes(component):
        manifest = read_manifest(DIFFA_GOLDENS / f"released-{component}.tsv")
        return {name: entry["shape"] for name, entry in manifest.items()}

    def get_module_shapes(build_module, rename):
        tensors = build_meta_module(build_module).state_dict()
        return {rename(name): tuple(tensor.shape) for name, tensor in tensors.items()}

    llada_config = llada.parse_config(RELEASED_CONFIG["llm_config"])
    llada_shapes = get_module_shapes(lambda: Transformer(llada_config), llada.get_checkpoint_name)
    assert llada_shapes == read_released_shapes("llada")

    whisper_config = diffa.WhisperConfig(**RELEASED_CONFIG["whisper_config"])
    whisper_shapes = get_module_shapes(lambda: diffa.WhisperEncoder(whisper_config), "model.encoder.{}".format)
    assert whisper_shapes == read_released_shapes("whisper")

    # Each tensor is an expanded scalar, so that the file is small.
    tensors = {name: torch.zeros(()).expand(shape) for name, shape in read_released_shapes("diffa2").items()}
    path = tmp_path / "pytorch_model.bin"
    torch.save(tensors, path)
    diffa.load_adapters(path, whisper_config, llada_config.hidden_size, torch.device("cpu"))
    assert len(llada.read_lora(path, llada_config)) == 5 * 32


@pytest.mark.parametrize("name", ["standard_one_block", "factor_stage1"])
def test_first_step_logits_match_golden(transformer, build_request, name):
    canvas, _ = build_request(CASES[name])
    token_ids = [*canvas.prompt, *[MASK_TOKEN_ID] * len(canvas.answer)]
    logits = compute_logits(transformer, token_ids, canvas.input_embeddings)
    assert_matches_golden(f"{name}_logits", logits[len(canvas.prompt) :], 2e-3)


@pytest.mark.parametrize("names", [*([name] for name in CASES), list(CASES)], ids=[*CASES, "one batch"])
def test_trajectories_match_golden_at_every_step(start_engine, build_request, names):
    engine = start_engine(token_budget=4_096)
    trajectories = {name: [] for name in names}
    futures = engine.submit_all([build_request(CASES[name], trajectories[name].append) for name in names])
    for name, future in zip(names, futures, strict=True):
        tokens = future.result().tokens
        case = CASES[name]
        assert trajectories[name] == case["answer_after_step"]
        stops_early = case["rule"] != "standard" and EOS_TOKEN_ID in tokens
        stop_index = tokens.index(EOS_TOKEN_ID) + 1 if stops_early else len(tokens)
        assert tokens[:stop_index] == case["final"][:stop_index]
        assert set(case["final"][stop_index:]) <= {EOS_TOKEN_ID, MASK_TOKEN_ID}
    assert engine.pass_count == max(map(len, trajectories.values()))


def compute_fill_count(case, confidences, step):
    """Return how many positions the authors' rule fills, given a block's confidences in descending order."""
    block_size = case["block_length"]
    if case["rule"] == "standard":
        steps_per_block = case["steps"] * block_size // case["length"]
        return block_size // steps_per_block + (step < block_size % steps_per_block)
    if case["rule"] == "threshold":
        return max(sum(confidence >= case["threshold"] for confidence in confidences), 1)
    fill_count = sum(confidence >= 1 - case["factor"] / (rank + 1) for rank, confidence in enumerate(confidences, 1))
    fill_count = max(fill_count, 1)
    masked_count = len(confidences)
    return masked_count if fill_count == masked_count - 1 else fill_count


def run_reference_sampler(transformer, case, canvas):
    """Yield the answer's tokens after each step of the authors' sampling loop."""
    answer = torch.full([case["length"]], MASK_TOKEN_ID)
    block_size = case["block_length"]
    for block_start in range(0, len(answer), block_size):
        for step in itertools.count():
            masked_indices = (answer[: block_start + block_size] == MASK_TOKEN_ID).nonzero()[:, 0]
            if len(masked_indices) == 0:
                break
            logits = compute_logits(transformer, [*canvas.prompt, *answer], canvas.input_embeddings)
            probabilities = logits[len(canvas.prompt) + masked_indices].cpu().double().softmax(1)
            confidences, predictions = probabilities[:, :MASK_TOKEN_ID].max(1)
            confidences, order = confidences.sort(descending=True, stable=True)
            selected = order[: compute_fill_count(case, confidences.tolist(), step)]
            answer[masked_indices[selected]] = predictions[selected]
            tokens = answer.tolist()
            yield tokens
            is_complete = EOS_TOKEN_ID in tokens and MASK_TOKEN_ID not in tokens[: tokens.index(EOS_TOKEN_ID)]
            if is_complete and case["rule"] != "standard":
                return


def generate_random_case(rng, rule):
    block_size = rng.choice([2, 3, 8, 13])
    block_count = rng.randint(1, 3)
    rule_parameters = {
        "standard": {"steps": block_count * rng.randint(1, block_size)},
        "factor": {"factor": rng.uniform(0.3, 3)},
        "threshold": {"threshold": rng.uniform(0.5, 0.95)},
    }
    return {
        "rule": rule,
        **rule_parameters[rule],
        "prompt_ids": rng.choices(range(EOS_TOKEN_ID), k=12),
        "length": block_size * block_count,
        "block_length": block_size,
        "audio": rng.choice(["a.wav", "b.wav"]),
        "audio_at": rng.randrange(12),
        "layout": "dual",
    }


@pytest.mark.parametrize("seed", range(8))
def test_batch_of_random_cases_matches_reference_sampler(start_engine, transformer, build_request, seed):
    rng = Random(seed)
    cases = [generate_random_case(rng, rule) for rule in ("standard", "factor", "threshold") * 2]
    trajectories = [[] for _ in cases]
    requests = [build_request(case, trajectory.append) for case, trajectory in zip(cases, trajectories, strict=True)]
    wait(start_engine().submit_all(requests))
    for case, (canvas, _), trajectory in zip(cases, requests, trajectories, strict=True):
        assert trajectory == list(run_reference_sampler(transformer, case, canvas))


@pytest.mark.parametrize("name", ["standard_one_block", "standard_uneven_steps"])
def test_baseline_tokens_match_golden(small_diffa, adapter_weights_path, build_request, name):
    baseline = Baseline(load_llada(small_diffa, adapter_weights_path))
    assert baseline.denoise(*build_request(CASES[name])).tokens == CASES[name]["final"]


def test_benchmark_model_spec_matches_released_config():
    assert model_specs.DIFFA.backbone == llada.parse_config(RELEASED_CONFIG["llm_config"])
    assert model_specs.DIFFA.whisper.items() <= RELEASED_CONFIG["whisper_config"].items()


def build_reference_prompt(reference_tokenizer, question, placeholder_ids):
    """Tokenize the prompt as one string, as the authors do, and insert the placeholders before the prefix's last id."""
    prefix = (
        "<|startoftext|><|start_header_id|>system<|end_header_id|>\n\nYou are a helpful voice assistant.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nThis is the audio: "
    )
    text = f"{prefix}<audio>. {question}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    token_ids = reference_tokenizer.encode(text).ids
    audio_index = len(reference_tokenizer.encode(prefix).ids) - 1
    return token_ids[:audio_index] + placeholder_ids + token_ids[audio_index:]


def test_prompts_match_reference_format(tokenizer, chat_template, small_diffa):
    reference_tokenizer = Tokenizer.from_file(str(small_diffa / "backbone/tokenizer.json"))
    audio = AudioEmbeddings(torch.zeros(70, 1))
    placeholder_ids = [tokenizer.audio_placeholder_token_id] * 70
    for question in ("What is playing?", "", "Is <audio> a café?\nA. Yes\nB. No"):
        prompt = chat_template.build_chat_prompt([Turn("user", [question, audio])])
        assert prompt.token_ids == build_reference_prompt(reference_tokenizer, question, placeholder_ids)
    expected = build_reference_prompt(reference_tokenizer, "Please transcribe the audio to text.", placeholder_ids)
    assert chat_template.build_transcription_prompt(audio).token_ids == expected


def test_each_clip_in_a_conversation_has_its_own_audio_prefix(tokenizer, chat_template):
    first_clip, second_clip, third_clip = (AudioEmbeddings(torch.zeros(length, 1)) for length in (1, 2, 3))
    turns = [
        Turn("system", ["Hi."]),
        Turn("user", [first_clip, "Same?", second_clip]),
        Turn("assistant", ["No."]),
        Turn("user", [third_clip]),
    ]
    prompt = chat_template.build_chat_prompt(turns)
    text = "".join(
        "#" if token_id == tokenizer.audio_placeholder_token_id else tokenizer.decode([token_id])
        for token_id in prompt.token_ids
    )
    assert text == (
        "system\n\nHi.user\n\nThis is the audio:# <audio>. This is the audio:## <audio>. Same?"
        "assistant\n\nNo.user\n\nThis is the audio:### <audio>. assistant\n\n"
    )
    assert [len(embeddings) for embeddings in prompt.audio_embeddings] == [1, 2, 3]


def test_user_text_cannot_inject_control_tokens(tokenizer, chat_template):
    def get_control_token_ids(text):
        token_ids = chat_template.build_chat_prompt([Turn("user", [text])]).token_ids
        return [token_id for token_id in token_ids if token_id not in tokenizer.text_token_ids]

    rng = Random(0)
    fragments = [*(f"<|{name}|>" for name in CONTROL_TOKENS), "\n", "a "]
    for _ in range(100):
        text = "".join(rng.choices(fragments, k=6))
        assert get_control_token_ids(text) == get_control_token_ids("a")
        assert tokenizer.decode(tokenizer.encode(text)) == text
