"""Each scheme as its source states it, in float64. Shares only tensor names with the product."""

import math

import torch

EQUATIONS = {}


def equations(function):
    EQUATIONS[function.__name__] = function
    return function


class Scope:
    """The weights under one prefix. Activations are [batch, position, width]."""

    def __init__(self, weights, config, prefix="model"):
        self.weights, self.config, self.prefix = weights, config, prefix
        self.depth = config.layers

    def __getitem__(self, name):
        return self.weights[f"{self.prefix}.{name}"]

    def blocks(self):
        return [Scope(self.weights, self.config, f"model.layers.{i}") for i in range(self.depth)]

    def sublayers(self):
        for i, b in enumerate(self.blocks()):
            yield i, b, "attention", b.attention
            yield i, b, "ffn", b.ffn

    def gain(self, path):
        return 1 + self[f"{path}.gain_offset"]

    def unit_rms(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt()

    def norm(self, name, x, alpha=1, within="norms"):
        """Only DyT needs to know the skip's weight, alpha."""
        path = f"{within}.{name}"
        if self.config.norm == "dyt":
            start = 0.8 if name == "attention_in" else 0.2 if name in ("ffn_in", "final") else 1
            return self.gain(path) * torch.tanh((start + self[f"{path}.slope_offset"]) * x / alpha)
        if self.config.norm == "layernorm":
            x = x - x.mean(-1, keepdim=True)
        return self.gain(path) * self.unit_rms(x)

    def attention(self, x, per_head="", joint="", inner_norm=False):
        config, parts = self.config, {}
        size = config.width // config.heads
        for part in "qkv":
            projected = x @ self[f"self_attn.{part}_proj.weight"].T
            if part in joint:
                projected = self.gain(f"self_attn.{part}_norm") * self.unit_rms(projected)
            heads = projected.unflatten(-1, (-1, size))
            if part in per_head or (config.qk_norm and part != "v" and not joint):
                heads = self.gain(f"self_attn.{part}_norm") * self.unit_rms(heads)
            parts[part] = heads
        future = torch.ones(x.shape[1], x.shape[1], device=x.device).triu(1).bool()
        outputs = []
        for head in range(config.heads):
            shared = head * parts["k"].shape[2] // config.heads
            q, k = (rope(t, config.rope_theta) for t in (parts["q"][:, :, head], parts["k"][:, :, shared]))
            scores = (q @ k.mT / math.sqrt(size)).masked_fill(future, -math.inf)
            outputs.append(scores.softmax(-1) @ parts["v"][:, :, shared])
        inner = torch.cat(outputs, -1)
        if inner_norm:
            inner = self.norm("inner_norm", inner, within="self_attn")
        return inner @ self["self_attn.o_proj.weight"].T

    def ffn(self, x, inner_norm=False):
        up = x @ self["mlp.up_proj.weight"].T
        if self.config.activation == "gelu":
            inner = up * (1 + torch.erf(up / math.sqrt(2))) / 2
        else:
            gate = x @ self["mlp.gate_proj.weight"].T
            inner = gate * gate.sigmoid() * up
        if inner_norm:
            inner = self.norm("inner_norm", inner, within="mlp")
        return inner @ self["mlp.down_proj.weight"].T


def rope(x, theta):
    """[..., position, size]: the two halves are a complex number, turned by position times frequency."""
    length, size = x.shape[-2:]
    angles = [[p * theta ** (-2 * j / size) for j in range(size // 2)] for p in range(length)]
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * x.new_tensor(angles))
    return torch.cat([turned.real, turned.imag], -1)


def reference_logits(weights, config, tokens):
    embedding = weights["model.embed_tokens.weight"]
    m, e = Scope(weights, config), embedding[tokens]
    if config.norm == "dyt":
        e = e * (math.sqrt(config.width) + m["embed_scale_offset"])
    head = embedding if config.tie_embeddings else weights["lm_head.weight"]
    return EQUATIONS[config.scheme](m, e, **config.constants) @ head.T


@equations
def post(m, x):
    for _, b, name, f in m.sublayers():
        x = b.norm(f"{name}_out", x + f(x))
    return x


@equations
def pre(m, x):
    for _, b, name, f in m.sublayers():
        x = x + f(b.norm(f"{name}_in", x))
    return m.norm("final", x)


@equations
def deepnorm(m, x, alpha=None):
    alpha = alpha or (2 * m.depth) ** (1 / 4)
    for _, b, name, f in m.sublayers():
        x = b.norm(f"{name}_out", alpha * x + f(x), alpha)
    return x


@equations
def mix_ln(m, x, post_blocks=None):
    post_blocks = post_blocks or math.floor(0.25 * m.depth)
    for i, b, name, f in m.sublayers():
        x = b.norm(f"{name}_out", x + f(x)) if i < post_blocks else x + f(b.norm(f"{name}_in", x))
    return m.norm("final", x)


@equations
def hybrid(m, x, first=0):
    for b in m.blocks()[first:]:
        z = b.norm("attention_out", x + b.attention(x, "qkv"))
        x = z + b.ffn(z)
    return m.norm("final", x)


@equations
def hybrid_star(m, x):
    b = m.blocks()[0]
    h = x + b.attention(b.norm("attention_in", x), "qkv")
    return hybrid(m, h + b.ffn(b.norm("ffn_in", h)), first=1)


@equations
def keel(m, e, alpha=None, final_norm=True):
    alpha, b = alpha or 2 * m.depth, m.blocks()[0]
    h = e + b.attention(b.norm("attention_in", e))
    x = b.norm("ffn_out", h + b.ffn(b.norm("ffn_in", h)))
    for _, b, name, f in list(m.sublayers())[2:]:
        x = b.norm(f"{name}_out", alpha * x + f(b.norm(f"{name}_in", x)), alpha)
    return m.norm("final", x) if final_norm else x


@equations
def residual(m, e):
    x = r = e
    for _, b, name, f in m.sublayers():
        o = f(x)
        x, r = b.norm(f"{name}_out", x + o), r + o
    return x + m.norm("dual", r)


@equations
def siamese(m, e):
    x = y = e
    for i, b in enumerate(m.blocks()):
        c = math.sqrt(2 * (i + 1))
        o = b.attention(b.gain("norms.attention_gain") * x + b.norm("attention_dual", y), "qkv")
        x, y = b.norm("attention_out", x + o / c), y + o
        o = b.ffn(b.norm("ffn_in", x + b.norm("ffn_dual", y)))
        x, y = x + o / c, y + o
    return m.norm("final", m.norm("main", x) + m.norm("dual", y))


@equations
def span(m, x):
    for i, b in enumerate(m.blocks()):
        h = b.norm("attention_out", x + b.attention(x if i else b.norm("attention_in", x)))
        x = b.norm("ffn_out", x + b.ffn(h))
    return x


@equations
def sandwich(m, e):
    x = m.blocks()[0].norm("embedding", e)
    for _, b, name, f in m.sublayers():
        x = x + b.norm(f"{name}_out", f(b.norm(f"{name}_in", x)))
    return m.norm("final", x)


@equations
def olmo2(m, x):
    for b in m.blocks():
        x = x + b.norm("attention_out", b.attention(x, joint="qk"))
        x = x + b.norm("ffn_out", b.ffn(x))
    return m.norm("final", x)


@equations
def ln_scaling(m, x):
    for i, b, name, f in m.sublayers():
        x = x + f(b.norm(f"{name}_in", x) / math.sqrt(i + 1))
    return m.norm("final", x)


@equations
def sub_ln(m, x):
    for _, b, name, f in m.sublayers():
        x = x + f(b.norm(f"{name}_in", x), inner_norm=True)
    return m.norm("final", x)


@equations
def hyper(m, e):
    xs, identity = torch.stack([e] * 4, -2), torch.eye(4).to(e)
    for number, (_, b, name, f) in enumerate(m.sublayers()):
        h = m.unit_rms(xs.flatten(-2)) @ b[f"scheme.{name}_router.weight"].T
        bias = b[f"scheme.{name}_route_offsets.weight"]
        scale = 0.01 + bias[24:]
        u = torch.sigmoid(scale[0] * h[..., :4] + bias[:4] + 4 * identity[number % 4] - 2)
        w = 2 * torch.sigmoid(scale[1] * h[..., 4:8] + bias[4:8])
        r = torch.exp((scale[2] * h[..., 8:] + bias[8:24]).unflatten(-1, (4, 4)) + 4 * identity)
        for _ in range(20):
            r = r / r.sum(-2, keepdim=True)
            r = r / r.sum(-1, keepdim=True)
        o = f(b.norm(f"{name}_in", torch.einsum("bts,btsd->btd", u, xs)))
        xs = torch.einsum("btrs,btsd->btrd", r, xs) + torch.einsum("bts,btd->btsd", w, o)
    return m.norm("final", xs.sum(-2))


@equations
def learned(m, x, start=None):
    angle = math.acos(1 - 2 * (start or 1 / (2 * m.depth)))
    for _, b, name, f in m.sublayers():
        g = (1 - torch.cos(angle + 10 * b["scheme.gates.weight"][int(name == "ffn")])) / 2
        s = x + f((1 - g) * b.norm(f"{name}_in", x) + g * x)
        x = (1 - g) * s + g * b.norm(f"{name}_out", s)
    return m.norm("final", x)
