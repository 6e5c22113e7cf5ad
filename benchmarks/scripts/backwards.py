"""Three sound Functions, into which the `patches` benchmark puts mistakes."""

import torch


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        rstd = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
        xhat = (x - x.mean(-1, keepdim=True)) * rstd
        ctx.save_for_backward(xhat, rstd, weight)
        return xhat * weight + bias

    @staticmethod
    def backward(ctx, dy):
        xhat, rstd, weight = ctx.saved_tensors
        dxhat = dy * weight
        c1 = (dxhat * xhat).mean(-1, keepdim=True)
        c2 = dxhat.mean(-1, keepdim=True)
        dx = (dxhat - xhat * c1 - c2) * rstd
        return dx, (dy * xhat).flatten(0, -2).sum(0), dy.flatten(0, -2).sum(0)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.scale = q.shape[-1] ** -0.5
        weights = (q @ k.mT * ctx.scale).softmax(-1)
        ctx.save_for_backward(q, k, v, weights)
        return weights @ v

    @staticmethod
    def backward(ctx, dout):
        q, k, v, weights = ctx.saved_tensors
        dv = weights.mT @ dout
        dweights = dout @ v.mT
        along = (dweights * weights).sum(-1, keepdim=True)
        dscores = weights * (dweights - along)
        dq = dscores @ k * ctx.scale
        dk = dscores.mT @ q * ctx.scale
        return dq, dk, dv


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return torch.nn.functional.silu(gate) * up

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        sigmoid = gate.sigmoid()
        slope = sigmoid * (1 + gate * (1 - sigmoid))
        return dy * up * slope, dy * gate * sigmoid
