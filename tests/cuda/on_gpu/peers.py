"""The timed models in plain PyTorch, with batch norm folded as it is in their ONNX files. The weights are arbitrary."""

import torch
from torch import nn


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.shortcut = nn.Identity() if inputs == 4 * width else nn.Conv2d(inputs, 4 * width, 1, stride)
        self.body = nn.Sequential(
            nn.Conv2d(inputs, width, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, stride, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 4 * width, 1),
        )

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        layers, inputs = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
        for width, count, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            layers += [Bottleneck(inputs, width, stride), *(Bottleneck(4 * width, width, 1) for _ in range(count - 1))]
            inputs = 4 * width
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))

    def forward(self, pixel_values):
        return self.layers(pixel_values)


class Inverted(nn.Module):
    def __init__(self, inputs, outputs, growth, stride):
        super().__init__()
        wide, self.has_shortcut = inputs * growth, inputs == outputs and stride == 1
        self.body = nn.Sequential(
            *([nn.Conv2d(inputs, wide, 1), nn.ReLU6(inplace=True)] if growth > 1 else []),
            nn.Conv2d(wide, wide, 3, stride, 1, groups=wide),
            nn.ReLU6(inplace=True),
            nn.Conv2d(wide, outputs, 1),
        )

    def forward(self, x):
        return self.body(x).add_(x) if self.has_shortcut else self.body(x)


class MobileNetV2(nn.Module):
    def __init__(self):
        super().__init__()
        layers, inputs = [nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU6(inplace=True), Inverted(32, 16, 1, 1)], 16
        for width, count, stride in ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)):
            layers += [Inverted(inputs, width, 6, stride), *(Inverted(width, width, 6, 1) for _ in range(count - 1))]
            inputs = width
        layers += [nn.Conv2d(inputs, 1280, 1), nn.ReLU6(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.layers = nn.Sequential(*layers, nn.Linear(1280, 1000))

    def forward(self, pixel_values):
        return self.layers(pixel_values)


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm, self.head = nn.Conv2d(3, 768, 16, 16), nn.LayerNorm(768), nn.Linear(768, 1000)
        self.token, self.positions = (nn.Parameter(torch.randn(1, count, 768)) for count in (1, 197))
        options = {"batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", **options) for _ in range(12))
        )

    def forward(self, pixel_values):
        x = torch.cat([self.token, self.patches(pixel_values).flatten(2).mT], 1) + self.positions
        return self.head(self.norm(self.layers(x))[:, 0])


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.types, self.positions = (nn.Embedding(count, 384) for count in (30522, 2, 512))
        self.norm = nn.LayerNorm(384)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(384, 12, 1536, 0, "gelu", batch_first=True) for _ in range(6)
        )

    def forward(self, input_ids, attention_mask, token_type_ids):
        x = self.norm(self.words(input_ids) + self.types(token_type_ids) + self.positions.weight[: input_ids.shape[1]])
        is_padding = attention_mask == 0
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=is_padding)
        return x


MODELS = {"resnet50": ResNet50, "mobilenetv2": MobileNetV2, "vit": ViT, "minilm": MiniLM}


def calls(name, feeds, device, dtype, is_compiled):
    """The ways to run a model without TF32: with either layout of images, and either form of attention."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    for layout, is_fused in ((torch.contiguous_format, True), (torch.channels_last, False)):
        torch.backends.mha.set_fastpath_enabled(is_fused)
        placed = {key: x.to(dtype, memory_format=layout) if x.ndim == 4 else x for key, x in feeds.items()}
        model = MODELS[name]().to(device, dtype, memory_format=layout).eval()
        torch.compiler.reset()
        yield prepared(torch.compile(model, dynamic=False) if is_compiled else model, placed, device)


def prepared(model, feeds, device):
    """A call that runs the model and waits for it. On a GPU it replays a CUDA graph."""

    @torch.no_grad()
    def forward():
        model(**feeds)

    if device == "cpu":
        return forward
    with torch.cuda.stream(torch.cuda.Stream()):  # capture needs the libraries to have chosen their kernels
        torch.cuda.synchronize()
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()

    def replay(_weights_kept_alive=model):
        graph.replay()
        torch.cuda.synchronize()

    return replay
