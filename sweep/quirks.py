"""Settings that the general rules cannot find: sizes that a model ties together, and defaults that do not run."""

from __future__ import annotations

from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig

_ENCODERS = {"encoder-decoder": "bert", "vision-encoder-decoder": "vit", "speech-encoder-decoder": "wav2vec2"}


def default_config(model_type: str) -> PretrainedConfig:
    if model_type in _ENCODERS:
        parts = CONFIG_MAPPING[_ENCODERS[model_type]](), CONFIG_MAPPING["bert"]()
        return CONFIG_MAPPING[model_type].from_encoder_decoder_configs(*parts, pad_token_id=0, decoder_start_token_id=2)
    return CONFIG_MAPPING[model_type]()


def settings_for(model_type: str, shrunk: dict[str, Any]) -> dict[str, Any]:
    return {}
