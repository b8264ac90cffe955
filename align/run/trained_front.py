"""Any point of a run's newest front, loaded from the run directory alone."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from align.data.prompts import PromptEncoder
from align.errors import UserError, format_suggestion
from align.lora.peft_files import load_adapter
from align.lora.per_request import AdapterProvider, load_adapter_provider
from align.lora.weights import Adapters, LoRAWeights
from align.models.backends import create_policy
from align.models.device import DeviceConfig
from align.models.initial_adapter import changes_base_weights, is_base_component
from align.models.loader import get_max_prompt_length, load_base_model
from align.models.policy import Policy
from align.pareto.spacing import ArcLength
from align.run.snapshot import open_run
from align.utils.loading import resolve_dtype


class TrainedFront:
    def __init__(self, run_directory: Path | str, overrides: dict[str, Any] | None = None) -> None:
        self.run = open_run(run_directory, overrides)  # a snapshot, if the run is unfinished
        self.front = self.run.load_front()
        self.config = self.run.read_config(overrides)
        self.objective_names = self.front.objectives
        self.slots_SK = self.front.preferences_SK

    def resolve_preference(
        self,
        preference: Mapping[str, float] | None = None,
        position: float | None = None,
        slot: int | None = None,
    ) -> NDArray:
        """Return the `preference_K` that exactly one of the three arguments specifies."""
        match preference, position, slot:
            case {}, None, None:
                return self.normalize_preference(preference)
            case None, int() | float() | np.number(), None:
                return self.get_preference_at(float(position))
            case None, None, int() | np.integer():
                if not 0 <= slot < len(self.slots_SK):
                    max_slot = len(self.slots_SK) - 1
                    raise UserError(f"slot={slot} is out of range. Use one from 0 to {max_slot}.")
                return self.slots_SK[slot]
        raise UserError(
            "pass exactly one of preference (weights by name), position (a number) and slot."
        )

    def preference_to_dict(self, preference_K: NDArray) -> dict[str, float]:
        return dict(zip(self.objective_names, preference_K.tolist(), strict=True))

    def normalize_preference(self, weights: Mapping[str, float]) -> NDArray:
        """Return `weights` as a `preference_K` that sums to 1. An omitted objective gets 0."""
        for name, weight in weights.items():
            if name not in self.objective_names:
                suggestion = format_suggestion(name, self.objective_names)
                raise UserError(f"this run has no objective {name}. {suggestion}")
            if not 0 <= weight < math.inf:
                raise UserError(f"{name}={weight} is not a valid weight. Use a finite number >= 0.")
        weights_K = np.array([weights.get(name, 0.0) for name in self.objective_names], dtype=float)
        if not weights_K.any():
            raise UserError("a preference needs a weight above 0 on at least one objective.")
        weights_K /= weights_K.max()  # so that the sum cannot overflow
        return weights_K / weights_K.sum()

    def get_preference_at(self, position: float) -> NDArray:
        """Return the `preference_K` at the fraction `position` of the front's arc length."""
        if len(self.objective_names) > 2:
            raise UserError(
                f"position requires 2 objectives, and this run has {len(self.objective_names)}. "
                "Pass a preference."
            )
        if not 0 <= position <= 1:
            raise UserError(f"position={position} is out of range. Use a value from 0 to 1.")
        if self.front.cdf:
            return ArcLength(np.array(self.front.cdf)).preferences(position)
        positions_S = np.array([point.position for point in self.front.points])
        return np.array([np.interp(position, positions_S, column) for column in self.slots_SK.T])

    @cached_property
    def initial_adapter(self) -> Adapters:
        """The adapter that training started from, which is part of the reference policy."""
        model_config = self.config.model
        if not model_config.adapter:
            return {}
        # Format 1 did not save PiSSA's or OLoRA's change of the base weights.
        is_incomplete = self.front.format_version == 1 and changes_base_weights(
            model_config.adapter
        )
        if is_incomplete:
            return load_base_model(model_config, torch.float32).initial_adapter
        saved = load_adapter(self.run.initial_adapter_directory, self.config.lora)
        if is_incomplete is None and is_base_component(
            load_base_model(model_config, torch.float32, {}).model, saved
        ):
            raise UserError(
                f"cannot read model.adapter={model_config.adapter}, a PiSSA or OLoRA adapter whose "
                "change of the base weights this format-1 run did not save. Restore it, or set "
                f"model.adapter to its new path in {self.run.config_path}."
            )
        return saved

    @cached_property
    def adapter_provider(self) -> AdapterProvider:
        return load_adapter_provider(
            self.config, self.slots_SK, self.load_slot_adapter, self.run.hypernetwork_path
        )

    def load_slot_adapter(self, slot: int) -> Adapters:
        """Return a slot's trained ranks. In its file they follow the initial adapter's ranks, and
        precede the zero padding that equalizes the layers' ranks."""
        lora_config = self.config.lora
        saved = load_adapter(self.run.path / self.front.points[slot].adapter, lora_config)
        trained = {}
        for name, (lora_a_1RI, lora_b_1OR) in saved.items():
            end = int(lora_a_1RI[0].any(dim=1).nonzero()[-1]) + 1
            ranks = slice(end - lora_config.rank, end)
            trained[name] = LoRAWeights(lora_a_1RI[:, ranks], lora_b_1OR[:, :, ranks])
        return trained

    def build_adapter(self, preference_K: NDArray) -> Adapters:
        return self.adapter_provider.build_adapter(preference_K)

    def load_policy(
        self, device: torch.device, dtype: str | None = None
    ) -> tuple[Policy, PromptEncoder]:
        """Load the reference policy, and its prompt encoder. No reward code is imported."""
        torch_dtype = resolve_dtype(device, dtype or self.config.runtime.dtype)
        base = load_base_model(self.config.model, torch_dtype, self.initial_adapter)
        prompt_encoder = PromptEncoder(
            base.tokenizer, self.config.data, get_max_prompt_length(base, self.config)
        )
        device_config = DeviceConfig.from_device(device, base.model, self.config)
        policy = create_policy(base, device_config, self.front.invocation, prompt_encoder.renderer)
        return policy, prompt_encoder
