"""GLM-4-Voice's decoder: flow matching maps speech codes to a log-mel spectrogram, and HiFT maps that to samples."""

from omnimask.tokenizers.glm_voice_decoder.decoder import SpeechDecoder, SpeechStream
from omnimask.tokenizers.glm_voice_decoder.loading import FILES, REPO_ID, load_speech_decoder

__all__ = ["FILES", "REPO_ID", "SpeechDecoder", "SpeechStream", "load_speech_decoder"]
