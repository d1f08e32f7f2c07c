"""Writes the training replies of `rlkernel loop experiment=smollm2`, and takes the same overrides.

No model is asked. Each pointwise problem is translated by rule into one C++ loop, and the replies say that they
are scripted. They are then graded like any others.
"""

import ast
import json
import sys

from rlkernel.cli.config import load_config
from rlkernel.loop.config import LoopConfig
from rlkernel.problems import load_problems

SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
FUNCTIONS = {
    "relu": "fmaxf({0}, 0)",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "elu": "{0} > 0 ? {0} : expf({0}) - 1",
    "abs": "fabsf({0})",
    "clamp": "fminf(fmaxf({0}, {1}), {2})",
    "hardswish": "{0} * fminf(fmaxf({0} + 3, 0), 6) / 6",
    "gelu": "{0} * (1 + erff({0} * 0.70710678f)) / 2",
    "silu": "{0} / (1 + expf(-{0}))",
    "mish": "{0} * tanhf(log1pf(expf(fminf({0}, 20))))",
    "softplus": "fmaxf({0}, 0) + log1pf(expf(-fabsf({0})))",
    "sigmoid": "1 / (1 + expf(-{0}))",
    "tanh": "tanhf({0})",
    "softsign": "{0} / (1 + fabsf({0}))",
    "sin": "sinf({0})",
    "sqrt": "sqrtf({0})",
    "log1p": "log1pf({0})",
    "exp": "expf({0})",
    "maximum": "fmaxf({0}, {1})",
}
REPLY = '''```python
import torch
import torch.nn as nn
from torch.utils.cpp_extension import load_inline

source = """
#include <cmath>
torch::Tensor run({parameters}) {{
  auto out = torch::empty_like(xs);
  float* o = out.data_ptr<float>();
{pointers}
  long n = xs.numel(), inner = xs.stride(1), count = xs.size(1);
  for (long i = 0; i < n; i++) {{
{body}
    o[i] = x;
  }}
  return out;
}}
"""
ext = load_inline("ext", source, functions=["run"], extra_cflags=["-O3", "-march=native", "-ffast-math"])


class ModelNew(nn.Module):
{constructor}    def forward(self, {inputs}):
        return ext.run({arguments})
```'''


def as_cpp(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
            return name
        case ast.Constant(value):
            return f"{float(str(value))}f"
        case ast.UnaryOp(ast.USub(), operand):
            return f"-{as_cpp(operand)}"
        case ast.BinOp(left, sign, right) if type(sign) in SIGNS:
            return f"{as_cpp(left)} {SIGNS[type(sign)]} {as_cpp(right)}"
        case ast.Call(ast.Attribute(_, name), arguments, []) if name in FUNCTIONS:
            return FUNCTIONS[name].format(*map(as_cpp, arguments))
    raise SystemExit(f"there is no rule for `{ast.unparse(node)}`: the rules cover problems.level=1")


def reply_to(problem: str) -> str:
    methods = {node.name: node for node in ast.walk(ast.parse(problem)) if isinstance(node, ast.FunctionDef)}
    forward, constructor = methods["forward"], methods.get("__init__")
    inputs = [argument.arg for argument in forward.args.args[1:]]
    values = [step.value for step in forward.body if isinstance(step, ast.Assign)]
    weights = [name for value in values for name in ast.unparse(value).split("self.")[1:]]
    places = dict.fromkeys(inputs, "i") | dict.fromkeys(weights, "i / inner % count")
    loads = [f"float {name} = p{name}[{place}];" for name, place in places.items()]
    return REPLY.format(
        parameters=", ".join(f"torch::Tensor {name}s" for name in places),
        pointers="\n".join(f"  float* p{name} = {name}s.data_ptr<float>();" for name in places),
        body="\n".join(f"    {line}" for line in [*loads, *(f"x = {as_cpp(value)};" for value in values)]),
        constructor=f"    {ast.get_source_segment(problem, constructor)}\n\n" if constructor else "",
        inputs=", ".join(inputs),
        arguments=", ".join([*inputs, *(f"self.{name}" for name in weights)]),
    )


def main(overrides: list[str]) -> None:
    config = load_config(LoopConfig, ["experiment=smollm2", *overrides])
    lines = []
    for problem in load_problems(config.problems, config.backend):
        choice = {"message": {"role": "assistant", "content": reply_to(problem.source)}, "finish_reason": "stop"}
        body = {"provider": "scripted", "model": "script_replies.py", "choices": [choice]}
        result = {"custom_id": f"{problem.hash[:12]}-r1-g1-k1", "response": {"status_code": 200, "body": body}}
        lines.append(json.dumps(result) + "\n")
    path = config.policy.path
    assert path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines), encoding="utf-8")
    print(f"{path}: {len(lines)} scripted replies")


if __name__ == "__main__":
    main(sys.argv[1:])
