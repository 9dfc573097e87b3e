"""Network definitions: the transformer backbone, the speech encoders and the voice activity detector."""
