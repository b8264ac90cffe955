"""The trainable state: the actor, which maps preferences to adapters, any critic, and Adam."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from align.config.schema import PPOConfig
from align.lora.grid import LoRAGrid
from align.lora.hypernetwork import LoRAHypernetwork
from align.lora.weights import Adapters, slice_adapters
from align.models.logprobs import MicroBatch, compute_completion_logprobs
from align.models.packing import MAX_SHORT_COMPLETION
from align.models.policy import Policy
from align.training.critic import Critic
from align.training.losses import compute_policy_loss
from align.utils.distributed import DistributedContext

MAX_CUDA_GRAPH_TOKENS = 8192  # a larger micro-batch saturates a GPU without a graph
MAX_CUDA_GRAPH_CACHE_BYTES = 2**27  # every graph keeps a copy of its prompts' KV cache
AVERAGE_KEY_PREFIX = "average."  # part of format 1


class PolicyMicroBatch(NamedTuple):
    """The inputs of one backward pass: a subset of a minibatch's slots and prompts."""

    slot_range: tuple[int, int]
    preferences_SK: Tensor  # of all slots
    model_input: MicroBatch
    old_logprobs_SBT: Tensor
    advantages_SBT: Tensor
    loss_weights_SBT: Tensor  # each token's weight in its slot's mean over the minibatch


class ActorCritic[Actor: LoRAGrid | LoRAHypernetwork](nn.Module):
    """If slots have their own weights, they are the leading axis of every parameter.

    `actor_learning_rates` lists the actor's optimizer groups, as submodules with their rates.
    """

    def __init__(
        self,
        policy: Policy,
        config: PPOConfig,
        actor: Actor,
        critic: Critic | None,
        actor_learning_rates: Sequence[tuple[nn.Module, float]],
    ) -> None:
        super().__init__()
        self.policy = policy
        self.config = config
        self.actor = actor
        self.critic = critic
        self.actor_learning_rates = actor_learning_rates
        self.averaged_weights: dict[str, Tensor] = {}
        self.to(policy.device_config.device)
        self._reset_optimizer()

    def _reset_optimizer(self) -> None:
        critic_groups = [(self.critic, self.config.critic_learning_rate)] if self.critic else []
        groups = [*critic_groups, *self.actor_learning_rates]
        self.optimizer = torch.optim.Adam(
            [{"params": module.parameters(), "lr": rate} for module, rate in groups], fused=True
        )
        for parameter in self.parameters():
            parameter.grad = torch.zeros_like(parameter)
        # A CUDA graph holds the parameters' addresses, so new parameters need new graphs.
        self._run_graphed_backward = self.policy.device_config.wrap_cuda_graph(self._run_backward)

    def build_adapters(self, preferences_SK: Tensor) -> Adapters:
        return self.actor(preferences_SK, self.policy.device_config.dtype)

    def accumulate_policy_gradient(self, micro_batch: PolicyMicroBatch) -> Tensor:
        """Return the micro-batch's contribution to each slot's loss and clip fraction, `[2, S]`."""
        model_input = micro_batch.model_input.model_input
        # Without a prompt cache, inputs have too many distinct shapes to amortize graph capture.
        has_small_cache = 0 < sum(t.nbytes for t in model_input.cache) <= MAX_CUDA_GRAPH_CACHE_BYTES
        token_count, device_config = model_input.tokens_NT.numel(), self.policy.device_config
        is_short = micro_batch.advantages_SBT.shape[2] <= MAX_SHORT_COMPLETION
        is_small = token_count <= min(MAX_CUDA_GRAPH_TOKENS, device_config.saved_tokens)
        if has_small_cache and is_short and is_small:
            return self._run_graphed_backward(micro_batch)
        return self._run_backward(micro_batch)

    def _run_backward(self, micro_batch: PolicyMicroBatch) -> Tensor:
        adapters = self.build_adapters(micro_batch.preferences_SK)
        adapters = slice_adapters(adapters, slice(*micro_batch.slot_range))
        logprobs_SBT = compute_completion_logprobs(
            self.policy, adapters, micro_batch.model_input, self.config.temperature
        )
        log_ratios_SBT = logprobs_SBT - micro_batch.old_logprobs_SBT
        losses_SBT, is_clipped_SBT = compute_policy_loss(
            log_ratios_SBT, micro_batch.advantages_SBT, self.config.clip
        )
        weighted_2SBT = torch.stack([losses_SBT, is_clipped_SBT]) * micro_batch.loss_weights_SBT
        means_2S = weighted_2SBT.sum(dim=(2, 3))
        means_2S[0].sum().backward()
        return means_2S.detach()

    def apply_gradients(self, distributed: DistributedContext) -> None:
        """All-reduce the gradients, clip each slot's actor and critic separately, and step.

        The caller zeroes the gradients.
        """
        has_slot_weights = isinstance(self.actor, LoRAGrid)
        group_count = len(next(self.actor.parameters())) if has_slot_weights else 1
        for module in filter(None, (self.actor, self.critic)):
            gradients = [
                distributed.all_reduce_sum(parameter.grad).view(group_count, -1)
                for parameter in module.parameters()
                if parameter.grad is not None
            ]
            norms_S = torch.stack([gradient.norm(dim=1) for gradient in gradients]).norm(dim=0)
            clip_factors_S = (self.config.max_grad_norm / norms_S).clamp(max=1)
            for gradient_SP in gradients:
                gradient_SP.mul_(clip_factors_S[:, None])
        self.optimizer.step()

    def set_lr_multiplier(self, multiplier: float) -> None:
        """Scale the actor's learning rates. The critic's stays constant."""
        actor_groups = self.optimizer.param_groups[-len(self.actor_learning_rates) :]
        for group, (_module, rate) in zip(actor_groups, self.actor_learning_rates, strict=True):
            group["lr"] = multiplier * rate

    def has_finite_weights(self) -> bool:
        return all(parameter.detach().norm().isfinite() for parameter in self.parameters())

    def update_weight_average(self, count: int) -> None:
        """Update the running mean of the actor's weights, to cover the last `count` calls."""
        averages = self.averaged_weights
        for key, parameter in self.actor.get_stored_parameters().items():
            weights = parameter.detach()
            averages[key] = averages[key].lerp(weights, 1 / count) if count > 1 else weights.clone()

    def build_averaged_actor(self) -> Actor:
        """Return the actor to export.

        Whitened advantages do not shrink near the optimum, so the weights keep oscillating around
        it, and their mean is closer to it than the last iterate.
        """
        actor = copy.deepcopy(self.actor)
        actor.requires_grad_(False)
        for key, parameter in actor.get_stored_parameters().items():
            parameter.copy_(self.averaged_weights[key])
        return actor

    def get_stored_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters by their keys in format 1, which must not change."""
        return {
            f"{prefix}.{key}": parameter
            for prefix, module in (("route", self.actor), ("critic", self.critic))
            if module
            for key, parameter in module.get_stored_parameters().items()
        }

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the weights, their running mean and the optimizer state, without copying."""
        tensors = {AVERAGE_KEY_PREFIX + key: mean for key, mean in self.averaged_weights.items()}
        for key, parameter in self.get_stored_parameters().items():
            tensors[key] = parameter.detach()
            tensors |= {f"{key}/{name}": t for name, t in self.optimizer.state[parameter].items()}
        return tensors

    def load_checkpoint_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Load the result of `get_checkpoint_tensors`, which may have another slot count."""
        device = self.policy.device_config.device
        keys = {parameter: key for key, parameter in self.get_stored_parameters().items()}
        for name, parameter in list(self.named_parameters()):
            module_name, _, attribute = name.rpartition(".")
            loaded = nn.Parameter(tensors[keys[parameter]].to(device))
            setattr(self.get_submodule(module_name), attribute, loaded)
        self._reset_optimizer()
        parameters = self.get_stored_parameters()
        for key, tensor in tensors.items():
            if key.startswith(AVERAGE_KEY_PREFIX):
                self.averaged_weights[key.removeprefix(AVERAGE_KEY_PREFIX)] = tensor.to(device)
            parameter_key, _, state_name = key.partition("/")
            if state_name:
                self.optimizer.state[parameters[parameter_key]][state_name] = tensor.to(device)

    def replicate_slots(self, slot_count: int) -> None:
        """Copy the first slot's adapter, critic and optimizer state to `slot_count` slots."""
        tensors = self.get_checkpoint_tensors()
        self.load_checkpoint_tensors(
            {key: t[[0] * slot_count] if t.ndim else t for key, t in tensors.items()}
        )

    def interpolate_slots(self, weights_SS: NDArray) -> None:
        """Set slot i to the sum of `weights_SS[i, j]` × slot j, in place to keep CUDA graphs valid.

        The slots share one initialization, so interpolating each factor approximates
        interpolating their products.
        """
        for tensor in self.get_checkpoint_tensors().values():
            if tensor.ndim:
                previous = tensor.clone()
                for row, weights_S in zip(tensor, weights_SS, strict=True):
                    (slots,) = weights_S.nonzero()
                    row[:] = sum(float(weights_S[slot]) * previous[slot] for slot in slots)
