"""The Whisper encoder, compared with transformers' implementation on random weights."""

import pytest
import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration
from transformers.audio_utils import mel_filter_bank

from omnimask.models import whisper
from omnimask.models.whisper import WhisperEncoder, build_mel_filters


@pytest.mark.parametrize("num_mel_bins", [80, 128])
def test_mel_filters_match_transformers(num_mel_bins):
    expected = mel_filter_bank(
        num_frequency_bins=201,
        num_mel_filters=num_mel_bins,
        min_frequency=0,
        max_frequency=8_000,
        sampling_rate=16_000,
        norm="slaney",
        mel_scale="slaney",
    )
    torch.testing.assert_close(build_mel_filters(num_mel_bins), torch.from_numpy(expected).T.float(), atol=1e-8, rtol=0)


@torch.no_grad()
def test_encoder_matches_transformers_and_ignores_padding(tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = WhisperConfig(d_model=24, encoder_layers=2, encoder_ffn_dim=40, decoder_layers=0, max_source_positions=25)
    reference = WhisperForConditionalGeneration(config).eval()
    for parameter in reference.model.encoder.parameters():
        parameter.normal_(std=0.3)
    reference.save_pretrained(tmp_path)
    mel = torch.randn(80, 50)
    expected = reference.model.encoder(mel[None]).last_hidden_state[0]
    encoder = WhisperEncoder(str(tmp_path)).encoder
    torch.testing.assert_close(encoder(mel), expected, atol=1e-5, rtol=0)

    lengths = (1, 24, 37)
    padded_outputs = [encoder(mel[:, :length]) for length in lengths]
    monkeypatch.setattr(whisper, "LENGTH_BUCKET_SIZE", 1)
    unpadded_outputs = [encoder(mel[:, :length]) for length in lengths]
    torch.testing.assert_close(padded_outputs, unpadded_outputs, atol=1e-5, rtol=0)
