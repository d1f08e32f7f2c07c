"""The operators that generated problems are made of. A change here changes which problems a seed gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["pointwise", "collective", "layer"]
Layout = Literal["rows", "signal", "image", "heads"]
Sign = Literal["mixed", "positive", "unknown"]


@dataclass(frozen=True)
class Operator:
    """In the templates, `{y}` and `{z}` are new inputs, `{c}` and `{last}` are the sizes of dimensions 1 and -1,
    `{out}` is a new size for dimension 1, `{d}` counts spatial dimensions, and `{ones}` broadcasts over them."""

    name: str
    kind: Kind
    expression: str
    member: str | None = None  # `self.<name>`
    constants: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    layouts: tuple[Layout, ...] = ("rows", "signal", "image", "heads")
    resize: str = "{}"  # of each spatial dimension
    # The rest keeps a chain from being constant, or from holding an operator that does nothing.
    needs: Sign | None = None
    gives: Sign | None = None  # None keeps the sign
    caps: bool = False  # many elements may share the greatest value
    normalises: bool = False  # a sum or a variance of the result is known in advance
    ends: Literal["sum", "max", "any"] | None = None  # comes last, as its result is tiny, huge or one value a row


_SPATIAL: tuple[Layout, ...] = ("signal", "image")
_ROWS: tuple[Layout, ...] = ("rows",)
_CHANNELS = _ROWS + _SPATIAL
_FACTORS = {"a": (0.5, 0.75, 1.25, 1.5, 2.0, 2.5)}
_OFFSETS = {"a": (0.1, 0.2, 0.25, 0.3, 0.4, 0.5)}
_WINDOWS = {"k": (3, 5, 7)}
_PER_CHANNEL = "nn.Parameter(torch.randn({c}{ones}))"

OPERATORS = (
    Operator("relu", "pointwise", "torch.relu(x)", needs="mixed", gives="positive"),
    Operator("leaky_relu", "pointwise", "F.leaky_relu(x, {a})", constants=_OFFSETS, needs="mixed"),
    Operator("elu", "pointwise", "F.elu(x)", needs="mixed"),
    Operator("abs", "pointwise", "torch.abs(x)", needs="mixed", gives="positive"),
    Operator("clamp", "pointwise", "torch.clamp(x, -{a}, {a})", constants=_OFFSETS, needs="mixed", caps=True),
    Operator("hardswish", "pointwise", "F.hardswish(x)", needs="mixed", gives="unknown"),
    Operator("gelu", "pointwise", "F.gelu(x)", gives="unknown"),
    Operator("silu", "pointwise", "F.silu(x)", gives="unknown"),
    Operator("mish", "pointwise", "F.mish(x)", gives="unknown"),
    Operator("softplus", "pointwise", "F.softplus(x)", needs="mixed", gives="positive"),
    Operator("sigmoid", "pointwise", "torch.sigmoid(x)", needs="mixed", gives="positive", caps=True),
    Operator("tanh", "pointwise", "torch.tanh(x)", caps=True),
    Operator("softsign", "pointwise", "F.softsign(x)", caps=True),
    Operator("sin", "pointwise", "torch.sin(x)", needs="mixed", caps=True),
    Operator("square", "pointwise", "x * x", gives="positive"),
    Operator("sqrt", "pointwise", "torch.sqrt(x + {a})", constants=_OFFSETS, needs="positive"),
    Operator("log1p", "pointwise", "torch.log1p(x)", needs="positive"),
    Operator("decay", "pointwise", "torch.exp(-x)", needs="positive", caps=True),
    Operator("scale", "pointwise", "x * {a}", constants=_FACTORS),
    Operator("divide", "pointwise", "x / {a}", constants=_FACTORS),
    Operator("shift", "pointwise", "x - {a}", constants=_OFFSETS, gives="unknown"),
    Operator("reflect", "pointwise", "{a} - x", constants=_OFFSETS, gives="unknown", caps=True),
    Operator("add", "pointwise", "x + {y}", gives="mixed"),
    Operator("subtract", "pointwise", "x - {y}", gives="mixed"),
    Operator("multiply", "pointwise", "x * {y}", gives="mixed"),
    Operator("maximum", "pointwise", "torch.maximum(x, {y})", gives="unknown"),
    Operator("gate", "pointwise", "x * torch.sigmoid({y})"),
    Operator("bias", "pointwise", "x + self.bias", _PER_CHANNEL, gives="mixed"),
    Operator("gain", "pointwise", "x * self.gain", _PER_CHANNEL, gives="mixed"),
    *(
        Operator(name, "collective", f"self.{name}(x)", member, layouts=layouts, gives=sign, normalises=True)  # type: ignore[arg-type]
        for name, member, layouts, sign in (
            ("layer_norm", "nn.LayerNorm({last})", ("rows", "signal", "heads"), "mixed"),
            ("rms_norm", "nn.RMSNorm({last}, eps=1e-5)", ("rows", "signal", "heads"), None),
            ("group_norm", "nn.GroupNorm(4, {c})", _CHANNELS, "mixed"),
            ("batch_norm", "nn.BatchNorm{d}d({c})", _SPATIAL, "mixed"),
            ("instance_norm", "nn.InstanceNorm{d}d({c})", _SPATIAL, "mixed"),
        )
    ),
    Operator("centre", "collective", "x - x.mean(dim=-1, keepdim=True)", gives="mixed", normalises=True),
    Operator("max_pool", "collective", "F.max_pool{d}d(x, 2)", layouts=_SPATIAL, resize="{} // 2", gives="unknown"),
    Operator("avg_pool", "collective", "F.avg_pool{d}d(x, 2)", layouts=_SPATIAL, resize="{} // 2"),
    Operator("softmax", "collective", "torch.softmax(x, dim={dim})", constants={"dim": (1, -1)}, ends="any"),
    Operator("log_softmax", "collective", "torch.log_softmax(x, dim=-1)", ends="any"),
    Operator("unit_length", "collective", "F.normalize(x, dim=1)", ends="any"),
    Operator("cumsum", "collective", "torch.cumsum(x, dim=-1)", ends="any"),
    Operator("transpose", "collective", "x.transpose(-1, -2).contiguous()", ends="any"),
    Operator("sum", "collective", "x.sum(dim={dim})", constants={"dim": (0, 1, -1)}, ends="sum"),
    Operator("mean", "collective", "x.mean(dim={dim})", constants={"dim": (0, 1, -1)}, ends="sum"),
    Operator("variance", "collective", "x.var(dim=-1)", ends="sum"),
    Operator("logsumexp", "collective", "torch.logsumexp(x, dim=-1)", ends="sum"),
    Operator("max", "collective", "x.amax(dim={dim})", constants={"dim": (1, -1)}, ends="max"),
    Operator("cosine", "collective", "F.cosine_similarity(x, {y}, dim=1)", ends="any"),
    Operator("squared_error", "collective", "((x - {y}) ** 2).mean(dim=-1)", ends="any"),
    *(
        Operator(name, "layer", f"self.{name}(x)", member, _WINDOWS, layouts, resize, gives="mixed")
        for name, member, layouts, resize in (
            ("linear", "nn.Linear({c}, {out})", _ROWS, "{}"),
            ("project", "nn.Linear({c}, {out}, bias=False)", _ROWS, "{}"),
            ("conv", "nn.Conv{d}d({c}, {out}, {k}, padding={k} // 2)", _SPATIAL, "{}"),
            ("strided_conv", "nn.Conv{d}d({c}, {out}, 4, stride=2, padding=1)", _SPATIAL, "{} // 2"),
            ("dilated_conv", "nn.Conv{d}d({c}, {out}, 3, padding=2, dilation=2)", _SPATIAL, "{}"),
            ("depthwise_conv", "nn.Conv{d}d({c}, {c}, {k}, padding={k} // 2, groups={c})", _SPATIAL, "{}"),
            ("pointwise_conv", "nn.Conv{d}d({c}, {out}, 1)", _SPATIAL, "{}"),
            ("upconv", "nn.ConvTranspose{d}d({c}, {out}, 4, stride=2, padding=1)", _SPATIAL, "{} * 2"),
        )
    ),
    Operator(
        "matmul",
        "layer",
        "x @ self.matmul",
        "nn.Parameter(torch.randn({c}, {out}) / {c}**0.5)",
        {},
        _ROWS,
        gives="mixed",
    ),
    Operator("residual", "layer", "x + self.residual(x)", "nn.Linear({c}, {c})", {}, _ROWS, gives="unknown"),
    Operator(
        "attention",
        "layer",
        "F.scaled_dot_product_attention(x, {y}, {z}, is_causal={causal})",
        constants={"causal": (False, True)},
        layouts=("heads",),
        gives="mixed",
    ),
)
