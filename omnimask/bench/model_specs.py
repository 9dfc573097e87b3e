"""Configurations of the models that can be built with random weights, and the workloads that they are timed on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from omnimask.models.transformer import TransformerConfig
from omnimask.tasks.config import DIFFA_TASK_CONFIG, TaskConfig, TaskName
from omnimask.tokenizers.glm_voice_decoder.config import SpeechDecoderConfig
from omnimask.tokenizers.magvit import ImageCodecConfig


@dataclass(frozen=True)
class Workload:
    """A canvas of fixed size with a fixed step count, since random weights never generate a stop token."""

    task: TaskName
    prompt_length: int  # tokens
    answer_length: int
    step_count: int

    @property
    def token_count(self) -> int:
        return self.prompt_length + self.answer_length


@dataclass(frozen=True)
class ModelSpec:
    """The configuration of each component of a model. A component that the model lacks is `None`."""

    backbone: TransformerConfig
    task_config: TaskConfig
    workloads: Mapping[str, Workload]  # the keys are public: `omnimask.bench.targets --tasks` takes them
    image_codec: ImageCodecConfig | None = None
    speech_decoder: SpeechDecoderConfig | None = None
    whisper: Mapping[str, int] | None = None  # DIFFA-2's speech encoder; if `None`, the encoder is SenseVoice

    def override_layer_count(self, layer_count: int | None) -> Self:
        """Return a copy whose backbone has `layer_count` layers, or `self` if `layer_count` is `None`."""
        if layer_count is None:
            return self
        return replace(self, backbone=replace(self.backbone, num_hidden_layers=layer_count))


RELEASED = ModelSpec(
    backbone=TransformerConfig(
        vocab_size=176_264,
        hidden_size=3_584,
        intermediate_size=18_944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        mask_token_id=151_666,
    ),
    task_config=TaskConfig(),
    workloads={
        # 5 s of speech, with the answer length of the authors' demo.
        "asr": Workload("transcribe", prompt_length=104, answer_length=50, step_count=25),
        "tts": Workload("speak", prompt_length=28, answer_length=50, step_count=25),
        "picture": Workload("draw", prompt_length=45, answer_length=260, step_count=50),
        "vqa": Workload("text_answer", prompt_length=1_050, answer_length=64, step_count=64),
    },
    image_codec=ImageCodecConfig(),
    speech_decoder=SpeechDecoderConfig(
        codebook_size=16_384,
        code_embedding_size=512,
        speaker_embedding_size=192,
        encoder_hidden_size=512,
        encoder_num_heads=8,
        encoder_intermediate_size=2_048,
        encoder_num_layers=6,
        estimator_channels=256,
        estimator_num_heads=8,
        estimator_head_dim=64,
        estimator_blocks_per_stage=4,
        estimator_num_mid_stages=12,
        vocoder_channels=512,
        f0_predictor_channels=512,
    ),
)

# A scaled-down `RELEASED` for smoke tests: it covers the same code paths in seconds.
SMALL = ModelSpec(
    backbone=replace(
        RELEASED.backbone,
        vocab_size=1_024,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        mask_token_id=511,
    ),
    task_config=TaskConfig(
        output_image_grid_size=4,
        input_image_grid_size=4,
        image_steps_by_quality={"medium": 5},
        max_segment_seconds=3,
        text_answer_length=8,
    ),
    workloads={
        "asr": Workload("transcribe", prompt_length=20, answer_length=8, step_count=4),
        "tts": Workload("speak", prompt_length=8, answer_length=8, step_count=4),
        "picture": Workload("draw", prompt_length=10, answer_length=20, step_count=5),
        "vqa": Workload("text_answer", prompt_length=40, answer_length=8, step_count=8),
    },
    image_codec=ImageCodecConfig(
        num_bits=8,
        num_groups=4,
        encoder_channels=(8, 8),
        encoder_block_counts=(1, 1),
        decoder_channels=(8, 8),
        decoder_block_counts=(1, 1),
    ),
    speech_decoder=SpeechDecoderConfig(
        codebook_size=256,
        code_embedding_size=16,
        speaker_embedding_size=192,
        encoder_hidden_size=32,
        encoder_num_heads=2,
        encoder_intermediate_size=64,
        encoder_num_layers=1,
        estimator_channels=32,
        estimator_num_heads=2,
        estimator_head_dim=16,
        estimator_blocks_per_stage=1,
        estimator_num_mid_stages=1,
        vocoder_channels=32,
        f0_predictor_channels=32,
    ),
)

DIFFA = ModelSpec(
    backbone=TransformerConfig(
        vocab_size=126_464,
        hidden_size=4_096,
        intermediate_size=12_288,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=32,
        rms_norm_eps=1e-5,
        rope_theta=5e5,
        mask_token_id=126_336,
        qkv_bias=False,
        logit_shift=0,
        rope_full_precision=True,
    ),
    task_config=DIFFA_TASK_CONFIG,
    # The prompt has 439 embeddings for 30 s of audio, and 40 text tokens.
    workloads={"question": Workload("text_answer", prompt_length=479, answer_length=128, step_count=128)},
    whisper={
        "num_mel_bins": 128,
        "d_model": 1_280,
        "encoder_layers": 32,
        "encoder_attention_heads": 20,
        "encoder_ffn_dim": 5_120,
    },
)

SMALL_DIFFA = ModelSpec(
    backbone=replace(
        DIFFA.backbone,
        vocab_size=1_024,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        mask_token_id=511,
    ),
    task_config=replace(DIFFA_TASK_CONFIG, min_transcript_length=8, text_answer_length=8),
    workloads={"question": Workload("text_answer", prompt_length=80, answer_length=64, step_count=64)},
    whisper={"d_model": 16, "encoder_layers": 4, "encoder_attention_heads": 1, "encoder_ffn_dim": 16},
)

# The keys are values of `--model`.
MODEL_SPECS = {"random": RELEASED, "random-small": SMALL, "random-diffa": DIFFA, "random-diffa-small": SMALL_DIFFA}
