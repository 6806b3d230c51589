"""The parameter shapes of the models that the benchmarks time."""

import itertools

Shapes = list[tuple[int, ...]]


def _encoder_layer(width: int) -> Shapes:
    """Two layer norms, attention and an MLP, all with biases."""
    dense = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [(width,)] * 4 + [shape for kernel in dense for shape in (kernel, kernel[1:])]


def _llama_layer(width: int, kv: int, hidden: int) -> Shapes:
    attention = [(width, width), (width, kv), (width, kv), (width, width)]
    return [(width,), *attention, (width,), (width, hidden), (width, hidden), (hidden, width)]


def _llama(vocabulary: int, width: int, kv: int, hidden: int, layers: int) -> Shapes:
    return [(vocabulary, width), *_llama_layer(width, kv, hidden) * layers, (width,)]


def _resnet50() -> Shapes:
    def convolution(size: int, inputs: int, outputs: int) -> Shapes:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, inputs = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(1, inputs, 4 * width)
        for _ in range(blocks):
            shapes += convolution(1, inputs, width) + convolution(3, width, width)
            shapes += convolution(1, width, 4 * width)
            inputs = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def _experts(layers: int = 8, experts: int = 16, width: int = 1024) -> Shapes:
    expert = [(width, 704), (width, 704), (704, width)]
    layer = [(width,), (width,), (width, experts), *[(width, width)] * 4, *expert * experts]
    return [(32000, width), *layer * layers]


def _unet() -> Shapes:
    """At each width, two convolutions with biases, and a projection of the time step."""
    widths = [3, 24, 48, 96, 192, 96, 48, 24]
    return [
        shape
        for before, width in itertools.pairwise(widths)
        for shape in ((3, 3, before, width), (width,), (3, 3, width, width), (width,), (64, width))
    ]


_VIT_ENDS: Shapes = [(16, 16, 3, 768), (1, 1, 768), (1, 197, 768), (768, 1000), (1000,)]

TREES: dict[str, Shapes] = {
    "llama1b": _llama(128256, 2048, 512, 8192, 16),
    "gpt2": [(50257, 768), (1024, 768), *_encoder_layer(768) * 12, (768,), (768,)],
    "lora": [(4096, 16), (16, 4096)] * 560,
    "tiny": [(128 * (i % 8 + 1),) for i in range(1000)],
    "resnet50": _resnet50(),
    "vit": [*_VIT_ENDS, *[(768,)] * 3, *_encoder_layer(768) * 12],
    "stacked": [(32000, 1024), (1024,), *((24, *s) for s in _llama_layer(1024, 256, 4096))],
    "experts": _experts(),
    "mlp": [(784, 512), (512,), (512, 10), (10,)],
    "unet": _unet(),
    "bert-large": [(30522, 1024), (512, 1024), (2, 1024), *_encoder_layer(1024) * 24],
    # Llama's proportions at a size for a CPU.
    "llama40m": _llama(16384, 512, 128, 2048, 8),
    "equal": [(1024, 1024)] * 16,
    "tiny-10k": [(128 * (i % 8 + 1),) for i in range(10_000)],
    # Optax's Muon compiles for minutes on the larger forms of these two.
    "lora-small": [(4096, 16), (16, 4096)] * 64,
    "experts-small": _experts(layers=2),
    "odd": _llama(30001, 1100, 220, 2900, 10),
}
#: What Muon takes of a model: the matrices between its embeddings and its head.
TREES |= {
    f"{name}-hidden": [shape for shape in TREES[name][embeddings:] if len(shape) == 2]
    for name, embeddings in (("llama1b", 1), ("gpt2", 2))
}
