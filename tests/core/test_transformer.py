"""The backbone, compared with the authors' outputs and with transformers' Qwen2, and its checkpoint validation."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from omnimask.errors import StartupError
from omnimask.models.omni_diffusion import load_transformer
from omnimask.training.loss import TrainingExample, compute_masked_loss
from tests.support.goldens import BACKBONE_DIRECTORY, DEVICE, VOCAB_SIZE

GOLDEN = load_file(BACKBONE_DIRECTORY / "forward.safetensors", device=str(DEVICE))


def compute_hidden_states(transformer, sequences, output_indices=None):
    token_ids = torch.cat(sequences)
    if output_indices is None:
        output_indices = torch.arange(len(token_ids), device=DEVICE)
    metadata = transformer.build_attention_metadata([len(sequence) for sequence in sequences])
    return transformer(transformer.embed_tokens(token_ids), metadata, output_indices)


@pytest.mark.parametrize("case", ["short", "long"])
def test_forward_matches_golden(transformer, case):
    golden = {key.removeprefix(f"{case}."): value for key, value in GOLDEN.items()}
    layer_outputs = []
    hooks = [
        layer.register_forward_hook(lambda _module, _inputs, output: layer_outputs.append(output))
        for layer in transformer.layers
    ]
    final_states = compute_hidden_states(transformer, [golden["input_ids"]])[golden["rows"]]
    for hook in hooks:
        hook.remove()
    logits = transformer.lm_head(final_states)
    torch.testing.assert_close(torch.stack(layer_outputs)[:, golden["rows"]], golden["layers"], atol=3e-4, rtol=0)
    torch.testing.assert_close(final_states, golden["final"], atol=3e-4, rtol=0)
    torch.testing.assert_close(logits[:, GOLDEN["columns"]], golden["logits"], atol=2e-3, rtol=0)
    torch.testing.assert_close(logits.logsumexp(1), golden["logsumexp"], atol=2e-3, rtol=0)
    assert logits.argmax(1).tolist() == golden["argmax"].tolist()


def test_packed_sequences_match_qwen2_without_causal_mask(transformer):
    qwen = Qwen2ForCausalLM(Qwen2Config(**vars(transformer.config), tie_word_embeddings=False)).to(DEVICE)
    qwen.load_state_dict(transformer.state_dict())
    generator = torch.Generator().manual_seed(0)
    sequences = [torch.randint(VOCAB_SIZE, (length,), generator=generator).to(DEVICE) for length in (1, 33, 7, 130)]
    expected_logits = []
    with torch.no_grad():
        for token_ids in sequences:
            attention_mask = torch.zeros(1, 1, len(token_ids), len(token_ids), device=DEVICE)
            expected_logits.append(qwen(token_ids[None], attention_mask=attention_mask).logits[0])
    output_indices = torch.tensor([170, 0, 33, 34, 40, 41], device=DEVICE)
    logits = transformer.lm_head(compute_hidden_states(transformer, sequences, output_indices))
    torch.testing.assert_close(logits, torch.cat(expected_logits)[output_indices], atol=2e-3, rtol=0)


def test_loss_of_packed_examples_matches_golden(transformer):
    token_ids = GOLDEN["loss.input_ids"].flatten()
    labels = GOLDEN["loss.labels"].flatten()
    positions = GOLDEN["loss.position_ids"].flatten()
    offsets = torch.nonzero(positions == 0)[1:, 0].tolist()
    sequences = zip(token_ids.tensor_split(offsets), labels.tensor_split(offsets), strict=True)
    examples = [
        TrainingExample(sequence_ids.tolist(), sequence_labels.tolist()) for sequence_ids, sequence_labels in sequences
    ]
    assert len(examples) > 1
    loss = compute_masked_loss(transformer, transformer.embed_tokens(token_ids), examples)
    assert loss.item() == pytest.approx(GOLDEN["loss.value"].item(), abs=2e-3)


@pytest.mark.parametrize(
    ("corrupt_tensors", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update({"model.extra": torch.ones(1)}), "unexpected tensor model.extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \(3,\)"),
    ],
)
def test_invalid_checkpoint_error_names_tensor(small_weights, tmp_path, corrupt_tensors, message):
    directory = shutil.copytree(small_weights, tmp_path / "model")
    weight_map = json.loads((directory / "model.safetensors.index.json").read_text())["weight_map"]
    shard_name = weight_map["model.norm.weight"]
    tensors = load_file(small_weights / shard_name)
    corrupt_tensors(tensors)
    save_file(tensors, directory / shard_name)
    with pytest.raises(StartupError, match=message):
        load_transformer(directory, DEVICE, torch.float32)


def test_truncated_shard_error_names_file(small_weights, tmp_path):
    shard_path = shutil.copytree(small_weights, tmp_path / "model") / "model-00002-of-00002.safetensors"
    shard_path.write_bytes(shard_path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=shard_path.name):
        load_transformer(shard_path.parent, DEVICE, torch.float32)
