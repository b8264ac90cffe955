"""Log-probabilities from the frozen LM head, computed in chunks so that logits never fill memory.

A is a completion token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from align.lora.linear import apply_frozen_weight

CPU_CHUNK_LOGITS = 2**23
GPU_CHUNK_LOGITS = 2**27


class LMHead(NamedTuple):
    """logits = cap · tanh(scale · (hidden · weightᵀ + bias) / cap), or that without a cap."""

    weight_VW: Tensor
    bias_V: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def compute_logits(self, hidden_W: Tensor) -> Tensor:
        logits_V = apply_frozen_weight(hidden_W.to(self.weight_VW.dtype), self.weight_VW)
        if self.bias_V is not None:
            logits_V += self.bias_V
        if self.scale != 1:
            logits_V *= self.scale
        return logits_V if self.cap is None else logits_V.div_(self.cap).tanh_().mul_(self.cap)

    def compute_log_softmax(self, hidden_W: Tensor) -> Tensor:
        """Return log-probabilities over the vocabulary, always in float32."""
        return normalize_logits(self.compute_logits(hidden_W), 1.0)

    def compute_input_gradient(self, grads_AV: Tensor, logits_AV: Tensor) -> Tensor:
        """Return the gradient of the hidden states, given that of their logits."""
        if self.cap is not None:
            grads_AV = grads_AV * (1 - (logits_AV / self.cap).square_())
        return grads_AV @ self.weight_VW * self.scale


def normalize_logits(logits_V: Tensor, temperature: float) -> Tensor:
    if torch.compiler.is_compiling():  # a constant vocabulary size gives aligned loads
        torch._dynamo.mark_static(logits_V, logits_V.ndim - 1)
    if temperature != 1:
        logits_V = logits_V.float() / temperature
    return logits_V.log_softmax(dim=-1, dtype=torch.float32)


def select_logprobs(
    logits_AV: Tensor, tokens_A1: Tensor, temperature: float, needs_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the tokens' log-probabilities and, if `needs_gradient`, softmax − one-hot."""
    logprobs_AV = normalize_logits(logits_AV, temperature)
    logprobs_A1 = logprobs_AV.gather(1, tokens_A1)
    if not needs_gradient:
        return logprobs_A1, None
    # p − 1 is formed in float32: for a near-certain token it cancels in bfloat16.
    residuals_A1 = logprobs_A1.expm1().to(logits_AV.dtype)
    return logprobs_A1, logprobs_AV.exp_().to(logits_AV.dtype).scatter_(1, tokens_A1, residuals_A1)


def compute_token_logprobs(
    hidden_AW: Tensor,
    head: LMHead,
    tokens_A: Tensor,
    temperature: float,
    select: Callable[..., Any] = select_logprobs,
) -> Tensor:
    """`select` may be a compiled `select_logprobs`, which never materializes float32 logits."""
    return _TokenLogprobs.apply(hidden_AW, head, tokens_A, temperature, select)


class _TokenLogprobs(torch.autograd.Function):
    """The head is frozen, so a token's gradient is known in the forward pass.

    It is (head[y] − E[head]) / temperature. Saving it takes W values a token; the logits take V.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden_AW: Tensor,
        head: LMHead,
        tokens_A: Tensor,
        temperature: float,
        select: Callable[..., Any],
    ) -> Tensor:
        max_logits = GPU_CHUNK_LOGITS if hidden_AW.is_cuda else CPU_CHUNK_LOGITS
        # Chunks are of equal size, because a last chunk of one row would be compiled again.
        chunk_count = -(-len(tokens_A) // max(1, max_logits // len(head.weight_VW)))
        chunks = hidden_AW.tensor_split(chunk_count), tokens_A[:, None].tensor_split(chunk_count)
        logprobs, gradients = [], []
        for hidden, tokens in zip(*chunks, strict=True):
            logits = head.compute_logits(hidden)
            # The tokens are cloned, because compiled code guards on a view's offset.
            logprobs_A1, residuals_AV = select(
                logits, tokens.clone(), temperature, ctx.needs_input_grad[0]
            )
            logprobs.append(logprobs_A1)
            if residuals_AV is not None:
                gradients.append(head.compute_input_gradient(residuals_AV, logits))
        if gradients:
            ctx.save_for_backward(torch.cat(gradients) / -temperature)
        return torch.cat(logprobs)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad_A: Tensor) -> tuple[Tensor, None, None, None, None]:
        (gradients_AW,) = ctx.saved_tensors
        return (grad_A[:, None] * gradients_AW).to(gradients_AW.dtype), None, None, None, None
