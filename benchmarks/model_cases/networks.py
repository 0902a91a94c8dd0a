"""ResNet-18 and a transformer of GPT-2's size. One block of each has a gate that the others lack."""

import torch
import torch.nn.functional as F
from torch import nn


class Gate(nn.Module):
    def forward(self, x):
        level = torch.log1p(x.square())  # forward
        wave = torch.sin(x)  # backward
        return x + 0.1 * level + 0.1 * wave


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, gated=False):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.gate, self.shortcut = Gate() if gated else nn.Identity(), nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = F.relu(self.bn1(self.conv1(x)))
        y = self.gate(self.bn2(self.conv2(y)))
        return F.relu(y + self.shortcut(x))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU())
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        pairs = enumerate(zip(widths, widths[1:]))
        self.blocks = nn.Sequential(*(Residual(a, b, b // a, gated=n == 5) for n, (a, b) in pairs))
        self.head = nn.Linear(512, 1000)

    def forward(self, images):
        x = F.max_pool2d(self.stem(images), 3, 2, 1)
        return self.head(self.blocks(x).mean((2, 3)))

    def inputs(self):
        return torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))


class Block(nn.Module):
    def __init__(self, width, heads, gated):
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gate = Gate() if gated else nn.Identity()

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        hidden = self.gate(F.gelu(self.up(self.norm2(x)), approximate="tanh"))
        return x + self.down(hidden)


class GPT2(nn.Module):
    def __init__(self, width=768, words=50257):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, 12, gated=n == 7) for n in range(12)))
        self.norm = nn.LayerNorm(width)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return F.linear(self.norm(self.blocks(x)), self.words.weight).flatten(0, 1)

    def inputs(self):
        return torch.randint(50257, (1, 128)), torch.randint(50257, (128,))
