"""The decoder's constants and configuration. `config.yaml` is parsed without executing its tags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from omnimask.errors import StartupError

OUTPUT_SAMPLE_RATE = 22_050
CODES_PER_SECOND = 12.5
HOP_LENGTH = 256  # samples per mel frame
NUM_MEL_BINS = 80

# Flow model.
ATTENTION_BLOCK_SIZE = 10  # codes; in the encoder, a code attends up to the end of its block
GUIDANCE_SCALE = 0.7

# Vocoder.
NUM_HARMONICS = 9
SINE_AMPLITUDE = 0.1
VOICED_NOISE_STD = 0.003
VOICED_THRESHOLD_HZ = 10
UPSAMPLE_FACTOR = 8  # the factor of each of the vocoder's two upsampling levels
FFT_SIZE = 16
FFT_HOP_LENGTH = 4
DILATIONS = (1, 3, 5)
LEAKY_RELU_SLOPE = 0.1
MAX_AMPLITUDE = 0.99


def count_mel_frames(code_count: int) -> int:
    return 441 * code_count // 64  # 441 / 64 is exactly OUTPUT_SAMPLE_RATE / HOP_LENGTH / CODES_PER_SECOND


@dataclass(frozen=True)
class SpeechDecoderConfig:
    codebook_size: int
    code_embedding_size: int
    speaker_embedding_size: int
    encoder_hidden_size: int
    encoder_num_heads: int
    encoder_intermediate_size: int
    encoder_num_layers: int
    estimator_channels: int
    estimator_num_heads: int
    estimator_head_dim: int
    estimator_blocks_per_stage: int
    estimator_num_mid_stages: int
    vocoder_channels: int
    f0_predictor_channels: int


# Maps each field of `SpeechDecoderConfig` to its dotted key in `config.yaml`.
CONFIG_KEYS = {
    "codebook_size": "flow.vocab_size",
    "code_embedding_size": "flow.input_size",
    "speaker_embedding_size": "flow.spk_embed_dim",
    "encoder_hidden_size": "flow.encoder.output_size",
    "encoder_num_heads": "flow.encoder.attention_heads",
    "encoder_intermediate_size": "flow.encoder.linear_units",
    "encoder_num_layers": "flow.encoder.num_blocks",
    "estimator_channels": "flow.decoder.estimator.channels.0",
    "estimator_num_heads": "flow.decoder.estimator.num_heads",
    "estimator_head_dim": "flow.decoder.estimator.attention_head_dim",
    "estimator_blocks_per_stage": "flow.decoder.estimator.n_blocks",
    "estimator_num_mid_stages": "flow.decoder.estimator.num_mid_blocks",
    "vocoder_channels": "hift.base_channels",
    "f0_predictor_channels": "hift.f0_predictor.cond_channels",
}
# These values are hard-coded. A checkpoint with other values would pass the shape checks but produce wrong audio.
REQUIRED_VALUES = {
    "flow.input_frame_rate": CODES_PER_SECOND,
    "flow.encoder.block_size": ATTENTION_BLOCK_SIZE,
    "flow.decoder.cfm_params.content.t_scheduler": "cosine",
    "flow.decoder.cfm_params.content.inference_cfg_rate": GUIDANCE_SCALE,
    "flow.decoder.estimator.act_fn": "gelu",
    "hift.sampling_rate": OUTPUT_SAMPLE_RATE,
    "hift.nsf_alpha": SINE_AMPLITUDE,
    "hift.nsf_sigma": VOICED_NOISE_STD,
    "hift.nsf_voiced_threshold": VOICED_THRESHOLD_HZ,
    "hift.upsample_rates": [UPSAMPLE_FACTOR] * 2,
    "hift.istft_params.hop_len": FFT_HOP_LENGTH,
    "hift.resblock_dilation_sizes": [list(DILATIONS)] * 3,
    "hift.source_resblock_dilation_sizes": [list(DILATIONS)] * 2,
    "hift.lrelu_slope": LEAKY_RELU_SLOPE,
    "hift.audio_limit": MAX_AMPLITUDE,
}


class _TagIgnoringLoader(yaml.SafeLoader):
    """Read only the data under tags such as `!new:` and `!apply:`, which name Python objects to import and call."""

    def construct_untagged(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node)
        return node.value


_TagIgnoringLoader.add_multi_constructor("!", _TagIgnoringLoader.construct_untagged)


def read_decoder_config(path: Path) -> SpeechDecoderConfig:
    """Parse the `config.yaml` at `path`. Raise `StartupError` for a missing or unsupported value."""
    try:
        document = yaml.load(path.read_bytes(), _TagIgnoringLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None

    def get_value(dotted_key: str) -> Any:
        value = document
        try:
            for key in dotted_key.split("."):
                value = value[int(key) if key.isdigit() else key]
                if isinstance(value, str) and value.startswith("<"):  # `!ref <name>` refers to a top-level value
                    value = document[value.strip("<>")]
        except (LookupError, TypeError):
            raise StartupError(f"{path} has no value for {dotted_key}.") from None
        return value

    for key, expected in REQUIRED_VALUES.items():
        value = get_value(key)
        if value != expected:
            raise StartupError(f"In {path}, {key} is {value!r}, but only {expected!r} is supported.")
    field_values = {}
    for field, key in CONFIG_KEYS.items():
        value = get_value(key)
        if type(value) is not int or value < 1:
            raise StartupError(f"In {path}, {key} is {value!r}; expected a positive integer.")
        field_values[field] = value
    return SpeechDecoderConfig(**field_values)
