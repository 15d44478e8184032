"""PyTorch's side of the benchmark of ported models."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from peer import Call, Prepared, adamw_step, serve_turns
from torch import Tensor

Forward = Callable[[], Tensor]


def model_and_forward(family: str, config: dict[str, Any], batch: int) -> tuple[torch.nn.Module, Forward]:
    """Each gives the same output as candle-transformers' model, which for a language model is the last position's."""
    ids = torch.randint(1000, (batch, 128))
    images = torch.randn(batch, 3, 224, 224)
    library: Any = transformers  # its constructors have no types
    match family:
        case "llama":
            model = library.LlamaForCausalLM(library.LlamaConfig(**config))
            return model, lambda: model(ids, logits_to_keep=1, use_cache=False).logits
        case "bert":
            model = library.BertModel(library.BertConfig(**config), add_pooling_layer=False)
            return model, lambda: model(ids).last_hidden_state
        case "t5":
            model = library.T5Model(library.T5Config(**config))
            return model, lambda: model(ids, decoder_input_ids=ids[:, :32])[0][:, -1] @ model.shared.weight.T
        case "whisper":
            sizes = {"encoder_ffn_dim": 4 * config["d_model"], "decoder_ffn_dim": 4 * config["d_model"]}
            model = library.WhisperModel(library.WhisperConfig(**config, **sizes))
            sound = torch.randn(batch, 80, 1000)
            return model, lambda: model(sound, decoder_input_ids=ids[:, :32], use_cache=False).last_hidden_state
        case "vit":
            model = library.ViTForImageClassification(library.ViTConfig(**config, num_labels=1000))
        case _:
            atto = {"depths": [2, 2, 6, 2], "hidden_sizes": [40, 80, 160, 320], "num_labels": 1000}
            model = library.ConvNextForImageClassification(library.ConvNextConfig(**atto))
    return model, lambda: model(images).logits


def training_step(work: dict[str, Any]) -> Call:
    model, forward = model_and_forward(work["family"], work["config"], work["batch"])
    return adamw_step(model, lambda: forward().square().mean())


if __name__ == "__main__":
    serve_turns(lambda work, _: Prepared([training_step(work)]))
