"""Export one benchmark model from PyTorch: python -m benchmarks.export NAME FILE."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn


class Call(nn.Module):
    """Gives a transformers model plain tensor arguments and results."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


def logits(model: nn.Module) -> nn.Module:
    return Call(model, lambda model, x: model(x).logits)


def with_seeded_weights(model: nn.Module) -> nn.Module:
    """Fit the batch norms to random images, so that activations neither vanish nor explode."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            nn.init.normal_(layer.bias, 0.5, 0.2)
    model.train()(torch.randn(4, 3, 224, 224))
    return model


def save(model: nn.Module, inputs: dict[str, Tensor], path: str, *, dynamo: bool = False, **options: Any) -> None:
    options |= {"external_data": False} if dynamo else {"opset_version": 17}
    torch.onnx.export(model.eval(), tuple(inputs.values()), path, input_names=list(inputs), dynamo=dynamo, **options)


def image() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def resnet18(path: str) -> None:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    save(with_seeded_weights(logits(transformers.ResNetForImageClassification(config))), image(), path)


def resnet50(path: str) -> None:
    save(logits(transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")), image(), path)


def mobilenetv2(path: str) -> None:
    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    save(with_seeded_weights(logits(transformers.MobileNetV2ForImageClassification(config))), image(), path)


def vit(path: str) -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    save(logits(model), image(), path, dynamo=True)


def distilgpt2(path: str) -> None:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
    save(logits(model), {"input_ids": torch.randint(1000, (1, 64))}, path, dynamo=True)


def distilgpt2_cache(path: str) -> None:
    """One decoding step for any number of new and cached tokens."""
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

    def step(model: nn.Module, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    past = {f"past.{layer}.{part}": torch.randn(2, 12, 5, 64) for layer in range(6) for part in ("key", "value")}
    tokens = {
        "input_ids": torch.randint(1000, (2, 3)),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
    }
    axes = {name: {0: "batch", 1: "total" if name == "attention_mask" else "new"} for name in tokens}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    outputs = ["logits", *(name.replace("past", "present") for name in past)]
    save(Call(model, step), tokens | past, path, dynamic_axes=axes, output_names=outputs)


def whisper_encoder(path: str) -> None:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    model = Call(encoder, lambda model, x: model(x).last_hidden_state)
    save(model, {"input_features": torch.randn(1, 80, 3000)}, path)


def lstm(path: str) -> None:
    save(Call(nn.LSTM(128, 256, num_layers=2), lambda model, x: model(x)[0]), {"x": torch.randn(100, 1, 128)}, path)


def mlp(path: str) -> None:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
    save(model, {"x": torch.randn(1, 64)}, path)


EXPORTERS = (resnet18, resnet50, mobilenetv2, vit, distilgpt2, distilgpt2_cache, whisper_encoder, lstm, mlp)

if __name__ == "__main__":
    name, destination = sys.argv[1:]
    torch.manual_seed(0)
    with torch.no_grad():
        {export.__name__.replace("_", "-"): export for export in EXPORTERS}[name](destination)
