"""Refuses a key of `config.json` that the model does not read, unless it cannot change what the model computes."""

import json
import re
from collections.abc import Iterable
from typing import Any

from finback.errors import StartupError
from finback.models.settings import REMEDY

# About files, training, generation's defaults, or how another library runs the same model.
_HARMLESS = re.compile(
    r"""
    _.* | architectures | model_type | auto_map | (torch_)?dtype | max_position_embeddings | (model_)?max_(seq_)?len.*
    | .*_version | .*_token_ids? | transformers\.js_config | unsloth_.* | is_llama_config | tokenizer_.*
    | .*_(dropout|pdrop) | dropout | initializer_range | .*aux_loss.* | seq_aux | router_jitter_noise
    | gradient_checkpointing | pretraining_tp | ep_size | use_cache | cache_implementation | use_flash_att.*
    | (attn|experts)_implementation | output_.*(attentions|states|logits|scores) | return_dict.* | torchscript
    | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward | keys_to_ignore_at_inference | base_model_.._plan
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    | do_sample | temperature | top_[kp] | typical_p | min_length | num_beam.* | num_return_sequences | early_stopping
    | (diversity|repetition|length)_penalty | .*no_repeat_ngram_size | remove_invalid_values | .*suppress_tokens
    """,
    re.VERBOSE,
)
# Any other text is taken for a note, such as a licence or a run's name, unless its key has one of these words.
_MODEL_WORDS = re.compile(
    r"act|algo|att(n|ention)|bias|cache|compress|embed|engram|expert|fmt|func|gat(e|ing)|head|index|layer|logit|method"
    r"|mlp|mode\b|moe|norm|position|precision|quant|rope|rotary|rout|scal|scor|type|window"
)
# What every model does where it does not read the key.
_IMPLIED: dict[str, list[Any]] = {
    **{
        key: [False]
        for key in (
            *("attention_bias", "mlp_bias", "tie_word_embeddings", "rope_interleaved", "use_sliding_window"),
            *("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"),
        )
    },
    "is_decoder": [False, True],
    "is_causal": [True],
    "partial_rotary_factor": [1],
    "pruned_heads": [{}],
}


def is_harmless(key: str) -> bool:
    return _HARMLESS.fullmatch(key) is not None


def refuse_unread(settings: dict[str, Any], read: Iterable[str], implied: dict[str, list[Any]]) -> None:
    """`implied` gives the values of a key, or of its entry for each layer, that say what the model does anyway."""
    known, implied = set(read), _IMPLIED | implied
    faults = []
    for key, value in settings.items():
        if value is None or key in known or is_harmless(key):
            continue
        if key in implied:
            if any(each not in implied[key] for each in (value if isinstance(value, list) else [value])):
                faults.append(f"{key} can only be {' or '.join(map(json.dumps, implied[key]))}")
        elif not isinstance(value, str) or _MODEL_WORDS.search(key):
            faults.append(f"{key} is unknown")
    if faults:
        raise StartupError(
            f"config.json has settings that finback does not implement for {settings['architectures'][0]}, and that "
            f"may change the results: {', '.join(faults)}; {REMEDY}"
        )
