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


MODELS = {"resnet50": ResNet50, "minilm": MiniLM}


def prepared(name, feeds, device):
    """A call that runs the model in true float32 and waits for it. On a GPU it replays a CUDA graph."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    model = MODELS[name]().to(device).eval()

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
