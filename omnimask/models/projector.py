"""The projector from a speech encoder's hidden states to the backbone's input embeddings."""

from torch import Tensor, nn

from omnimask.layers.linear import Linear


class Projector(nn.Module):
    def __init__(self, encoder_output_size: int, hidden_size: int) -> None:
        super().__init__()
        self.pre_proj_layernorm = nn.LayerNorm(encoder_output_size)
        self.mlp = nn.Sequential(
            Linear(encoder_output_size, hidden_size, bias=False),
            nn.GELU(),
            Linear(hidden_size, hidden_size, bias=False),
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.mlp(self.pre_proj_layernorm(hidden_states))
