"""A stock causal language model whose linear layers take a stack of adapters.

Nothing here depends on an architecture's name. Probe passes show which layers can be adapted, and
what the model does to its logits.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from align.lora.linear import LINEAR_TYPES, MultiLoRALinear, get_weight, is_quantized
from align.lora.weights import LoRAUpdate
from align.models.lm_head import LMHead
from align.utils.loading import SDPA_BACKENDS

PROBE_SHAPE = 3, 7  # rows and tokens, unlike any width
# Of a state's norm. Half precision rounds by a few percent; a wrong mask or position does more.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
SMALL_LOGIT = 2**-10  # at which a soft cap is linear
LARGE_LOGIT = 2**30  # at which it saturates


class UnsupportedModelError(Exception):
    """A back end cannot run the model. The message completes "the back end ..."."""


class HeadInputRecorder(nn.Module):
    """Replaces the LM head, so that a pass yields hidden states and computes no logits."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight = head.weight
        self.hidden: Tensor | None = None
        self.logits: Tensor | None = None  # what to return in place of no tokens

    def forward(self, hidden_NTW: Tensor) -> Tensor:
        self.hidden = hidden_NTW
        if self.logits is not None:
            return self.logits
        return hidden_NTW.new_zeros(len(hidden_NTW), 0, len(self.weight))


class AdaptedModel:
    def __init__(self, model: Any, adapts_prompts: bool) -> None:
        self.model = model
        parameters = inspect.signature(model.forward).parameters
        self.takes_positions = bool({"position_ids", "kwargs"} & parameters.keys())
        head = model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise UnsupportedModelError("needs one linear LM head")
        self.recorder = HeadInputRecorder(head)
        self.head_name = next(name for name, module in model.named_modules() if module is head)
        model.set_submodule(self.head_name, self.recorder)
        self.linears: dict[str, MultiLoRALinear] = {}
        self.head = self._probe_head(head)
        for name in self._find_token_linears(adapts_prompts):
            self.linears[name] = MultiLoRALinear(model.get_submodule(name))
            model.set_submodule(name, self.linears[name])
        if not self.linears:
            raise UnsupportedModelError("finds no linear layer to adapt")

    def run_forward(
        self, adapters: Mapping[str, LoRAUpdate], tokens: Tensor, positions: Tensor, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """Return the LM head's input, and the stock output. Each slot's rows are consecutive."""
        if self.takes_positions:
            inputs["position_ids"] = positions
        self._bind_adapters(adapters)
        try:
            with sdpa_kernel(SDPA_BACKENDS):
                output = self.model(input_ids=tokens, **inputs)
            if self.recorder.hidden is None:
                raise UnsupportedModelError("needs a model that calls its LM head")
            return self.recorder.hidden, output
        finally:
            self._bind_adapters({})
            self.recorder.hidden = None

    def _bind_adapters(self, adapters: Mapping[str, LoRAUpdate]) -> None:
        # Attributes, not arguments, so that every layer runs the same compiled graph.
        for name, linear in self.linears.items():
            vars(linear)["lora"] = adapters.get(name)  # Module.__setattr__ is slow

    @torch.no_grad()
    def run_probe(self, shape: tuple[int, int] = PROBE_SHAPE, **inputs: Any) -> Any:
        """Return the stock output for arbitrary tokens."""
        device = self.recorder.weight.device
        tokens = torch.arange(shape[0] * shape[1], device=device).view(shape) % 3 + 2
        positions = torch.arange(shape[1], device=device).expand(shape)
        return self.run_forward({}, tokens, positions, **inputs)[1]

    def _probe_head(self, head: nn.Linear) -> LMHead:
        """Fit cap · tanh(scale · x / cap) to what the model makes of two known logits."""
        logits_12V = head.weight.new_empty(1, 2, len(head.weight), dtype=torch.float32)
        logits_12V[0, 0] = SMALL_LOGIT
        logits_12V[0, 1] = LARGE_LOGIT
        self.recorder.logits = logits_12V
        logits_2V = self.run_probe((1, 2), use_cache=False).logits[0]
        self.recorder.logits = None
        small, large = logits_2V.median(dim=1).values.tolist()
        scale = float(f"{small / SMALL_LOGIT:.6g}")
        cap = large if large < scale * LARGE_LOGIT / 2 else None
        weight_VW = head.weight.data
        bias_V: Tensor | None = head.bias
        if type(head) is not nn.Linear:  # a subclass may rescale each token's logit
            bias_V = head(weight_VW.new_zeros(weight_VW.shape[1])).to(weight_VW)
            weight_VW = (head(torch.eye(weight_VW.shape[1]).to(weight_VW)) - bias_V).T.to(weight_VW)
        vocabulary = slice(logits_2V.shape[1])  # some models drop the rows that pad it
        bias_V = None if bias_V is None else bias_V[vocabulary]
        return LMHead(weight_VW[vocabulary], bias_V, scale, cap)

    def _find_token_linears(self, adapts_prompts: bool) -> list[str]:
        """Return the decoder layers' linear modules that see each new token once, in row order.

        That excludes experts, a vision tower, projections of the whole cache, and modules whose
        weights are read directly. PEFT's activated LoRA also needs inputs with a token axis.
        """
        row_count, length = PROBE_SHAPE
        prefill_shapes = [(row_count, length), *([(row_count * length,)] if adapts_prompts else [])]
        shapes: dict[str, list[tuple[int, ...] | None]] = defaultdict(list)

        def make_hook(name: str) -> Any:
            def record_call(module: nn.Linear, inputs: tuple[Tensor, ...], output: Any) -> None:
                is_linear = len(inputs) == 1 and _is_plain_product(module, inputs[0], output)
                shapes[name].append(tuple(inputs[0].shape[:-1]) if is_linear else None)

            return record_call

        conversions = get_model_conversion_mapping(self.model)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                if isinstance(module, LINEAR_TYPES) and _is_peft_target(
                    self.model, name, renamings
                ):
                    stack.enter_context(module.register_forward_hook(make_hook(name)))
            self.run_probe(use_cache=False)
            names = [n for n, calls in shapes.items() if all(s in prefill_shapes for s in calls)]
            cache = getattr(self.run_probe(use_cache=True), "cache", None)
            if cache is not None:
                shapes.clear()
                self.run_probe((row_count, 1), use_cache=True, cache=cache)
                step_shapes = {(row_count, 1), (row_count,)}
                names = [
                    name for name in names if shapes[name] and set(shapes[name]) <= step_shapes
                ]
        return [name for name, _ in self.model.named_modules() if name in names]


def find_adapted_layers(model: Any) -> list[str]:
    """Return the names of the layers that a front adapts. `model` keeps its stock modules."""
    modules = dict(model.named_modules())
    adapted = AdaptedModel(model, adapts_prompts=True)
    for name in (adapted.head_name, *adapted.linears):
        model.set_submodule(name, modules[name])
    return list(adapted.linears)


def _is_peft_target(model: Any, name: str, renamings: list[WeightRenaming]) -> bool:
    parent_name, _, child_name = name.rpartition(".")
    if not (name_in_layer := re.search(r"\.\d+\..+", name)):
        return False
    # PEFT applies the checkpoint's renamings to an adapter's keys too, and then misses the layer.
    renamed, _ = rename_source_key(f"{name}.lora_A", renamings, [])
    # A state-space mixer's fused kernels read out_proj's weight directly, so PEFT refuses it.
    is_mixer = type(model.get_submodule(parent_name)).__name__.endswith("Mixer")
    return f"{name_in_layer[0]}." in renamed and not (is_mixer and child_name == "out_proj")


def _is_plain_product(module: nn.Linear, inputs: Tensor, output: Any) -> bool:
    """A subclass, such as a router or a quantizing layer, may compute something else."""
    if type(module) in LINEAR_TYPES or is_quantized(module):
        return True
    if not isinstance(output, Tensor) or inputs.dtype != module.weight.dtype:
        return False
    expected = F.linear(inputs, get_weight(module), module.bias)
    return expected.shape == output.shape and torch.allclose(expected, output, 1e-2, 1e-4)
