"""Tiny random versions of Transformers' architectures, and inputs that they take."""

import contextlib
import copy
import dataclasses
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH, HEADS, HEAD_SIZE, VOCABULARY = 32, 4, 8, 96
ORDINARY_TOKENS = 10, 60  # Special tokens lie outside this range.
MOST_PARAMETERS = 3_000_000

# A setting that is a number takes the value of the first pattern that matches its whole name.
SETTINGS = {
    r".*(dropout|drop_?(path|rate|prob)|pdrop|layerdrop|jitter|mask_time_prob).*": 0.0,
    r".*vocab_size.*": VOCABULARY,
    r"codebook_size|num_embeddings": 64,
    r"indexer_kv_heads": 1,
    r"(.*_)?(num_)?(key_value|kv)_heads|num_query_groups": 2,
    r".*(n|num)_.*heads?(_.*)?|.*attention_heads": HEADS,
    r"qk_(rope|nope)_head_dim": HEAD_SIZE,
    r"qk_head_dim": 2 * HEAD_SIZE,
    r".*(head_dim|head_size|d_kv|d_head|kv_channels)|rotary_dim": HEAD_SIZE,
    r"num_(nextn_predict|mtp|kv_shared)_layers|mtp_num_.*layers": 0,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|.*n_?groups|n_shared_experts": 1,
    r"(.*_)?(n|num)_(.*_)?(layers?|blocks)|(en|de)coder_layers|depth|layers": 2,
    r".*experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(.*_)?(n|num)_(.*_)?experts": 4,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size|local_attention": 4,
    r"index_topk|indexer_budget": 4,
    r"index_kpool|indexer_compress_ratio": 2,
    r".*softcapping|attn_logit_softcap": 2.0,
    r".*(lora_rank|d_state|state_size|chunk_size|kv_dim)": 8,
    r".*(hidden|intermediate|embed(ding)?|ffn?|mlp|proj(ection)?|output)_?(size|dim)(_.*)?": WIDTH,
    r"d_model|emb_dim|projector_.*_dim|output_channels|d_ff|d_inner|n_embd|n_inner": WIDTH,
    r"dim|.*_width|.*hidden_act_size|d_embed": WIDTH,
    r"max_position_embeddings|n_positions|max_target_positions|max_seq_len": 128,
    r"max_source_positions": 9,
    r"num_mel_bins": 16,
    r"image_size": 16,
    r"patch_size": 4,
    r"num_frames|frames_per_clip": 4,
    r"crop_size": 16,
    r"mm_tokens_per_image|num_query_tokens|num_queries": 4,
}
# Settings that are None by default, and are otherwise derived from sizes that no longer hold.
SET_IF_NONE = {
    "head_dim": HEAD_SIZE,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# What the patterns get wrong, by model type.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
OVERRIDES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA | _HYBRID,
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gemma3n_text": {"laurel_rank": 4, "intermediate_size": WIDTH},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "llama4_text": {"no_rope_layers": [1, 0], "moe_layers": [1]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"vision_output_dim": 3 * WIDTH},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 16},
    "sam_vision_model": {"num_pos_feats": WIDTH // 2, "window_size": 2},
    "sam_hq_vision_model": {"num_pos_feats": WIDTH // 2, "window_size": 2},
    "swin": {"depths": [2], "num_heads": [HEADS], "window_size": 2},
    "swinv2": {"depths": [2], "num_heads": [HEADS], "window_size": 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
# Towers that a model's default configuration leaves out.
TOWERS = {"gemma4": {"vision_config": "gemma4_vision"}}

TASKS = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    {
        name: model
        for name, model in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if name not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES  # Encoders stay encoders.
    },
    modeling_auto.MODEL_MAPPING_NAMES,
]


def architectures():
    return sorted({name for task in TASKS for name in task})


def model_class(name):
    found = next(task[name] for task in TASKS if name in task)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def _shrunk(name, value, special_tokens):
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return SET_IF_NONE.get(name) if value is None else None
    if re.fullmatch(r".*token_(id|index)", name):
        fresh = ORDINARY_TOKENS[1] + len(special_tokens)
        return (
            SPECIAL_TOKENS[name]
            if name in SPECIAL_TOKENS
            else special_tokens.setdefault(value, fresh)
        )
    for pattern, small in SETTINGS.items():
        if re.fullmatch(pattern, name):
            if value > 0:
                return small
            return value if small == 0 else None  # A zero may stand where the class has more.
    return None


def _one_of_each(kinds, layers):
    """Such as one sliding layer and one full layer."""
    distinct = list(dict.fromkeys(kinds))
    return (distinct * layers)[:layers]


def _settings(default, special_tokens):
    settings = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_settings(value, special_tokens))
        elif (small := _shrunk(name, value, special_tokens)) is not None:
            settings[name] = small
        elif name == "eos_token_id" and value:
            settings[name] = SPECIAL_TOKENS[name]
        elif name in ("image_size", "patch_size") and isinstance(value, (list, tuple)):
            settings[name] = [_shrunk(name, 1, special_tokens)] * len(value)
        elif name == "conv_dim":
            settings[name] = [8] * len(value)
        elif re.fullmatch(r".*(indexes|_indices|feature_layers?)", name) and isinstance(
            value, (list, tuple)
        ):
            settings[name] = [0, 1][: len(value)]

    layers = getattr(default, "num_hidden_layers", None)
    for field in dataclasses.fields(default):
        value = vars(default).get(field.name)
        for_each_layer = isinstance(value, (list, tuple)) and 4 < len(value) == layers
        if for_each_layer and all(isinstance(x, (str, int, float)) for x in value):
            settings.setdefault(field.name, _one_of_each(value, 2))
    if "kv_lora_rank" in settings:  # Latent attention has no grouped heads.
        settings["num_key_value_heads"] = HEADS
    if vars(default).get("num_key_value_heads", 0) == vars(default).get("num_attention_heads"):
        settings["num_key_value_heads"] = HEADS
    return settings | copy.deepcopy(OVERRIDES.get(default.model_type, {}))


def config_of(name, **settings):
    default_of = transformers.AutoConfig.for_model
    default = default_of(name, **{key: default_of(x) for key, x in TOWERS.get(name, {}).items()})
    return type(default)(**_settings(default, {}) | settings)


def _fit_rotary_sections(model):
    """Multimodal RoPE divides a head's frequencies among time, height and width."""
    for module in model.modules():
        if getattr(module, "mrope_section", None) is not None and hasattr(module, "inv_freq"):
            sections = module.mrope_section
            module.mrope_section = [1] * (len(sections) - 1) + [
                len(module.inv_freq) - len(sections) + 1
            ]


def build(name, config, implementation):
    """Two calls give the same weights. They are large enough that attention matters."""
    torch.manual_seed(0)
    model = model_class(name)._from_config(
        copy.deepcopy(config),
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    )
    _fit_rotary_sections(model)
    with torch.no_grad():
        for x in model.parameters():
            if x.is_floating_point() and x.ndim > 1:
                x.normal_(std=max(1, x[0].numel()) ** -0.5)
            elif x.is_floating_point():
                x.add_(torch.randn_like(x), alpha=0.2)  # Gates and scales often start at zero.
    return model.eval()


def expect_tiny(name, config):
    with torch.device("meta"):
        model = model_class(name)._from_config(copy.deepcopy(config), attn_implementation="eager")
    count = sum(x.numel() for x in model.parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")


def _first(value):
    return value[0] if isinstance(value, (list, tuple)) else value


def _images(config, count):
    """The ways in which models take `count` images."""
    vision = getattr(config, "vision_config", None) or config
    side = _first(getattr(vision, "image_size", None)) or 32
    side = side if side <= 64 else 32
    patch = _first(getattr(vision, "patch_size", None)) or 4
    channels = getattr(vision, "num_channels", 3)
    pixels = torch.randn(count, channels, side, side)
    sizes = torch.tensor([[side, side]] * count)
    frames = getattr(vision, "temporal_patch_size", 1)
    grid = torch.tensor([[1, 4, 4]] * count)
    yield {
        "pixel_values": torch.randn(count * 16, channels * frames * patch**2),
        "image_grid_thw": grid,
    }
    yield {"pixel_values": torch.randn(count * 16, channels, patch, patch), "image_grid_thw": grid}
    patches = torch.randn(count, 36, channels * patch**2)
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(count, -1, -1)
    yield {"pixel_values": patches, "image_position_ids": places}
    yield {
        "pixel_values": patches,
        "spatial_shapes": torch.tensor([[4, 6]] * count),
        "pixel_attention_mask": (torch.arange(36) < 24).expand(count, -1).int(),
    }
    yield {"pixel_values": pixels}
    yield {"pixel_values": pixels, "image_sizes": sizes}
    yield {"pixel_values": pixels[:, None]}
    yield {
        "pixel_values": torch.randn(count, 1, 4, channels, side, side),
        "aspect_ratio_ids": torch.ones(count, 1, dtype=torch.int64),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 0, 0]]] * count),
    }
    video = pixels[:, None] + torch.randn(count, getattr(vision, "num_frames", 4), 1, side, side)
    yield {"pixel_values": video}
    yield {"pixel_values_videos": video}


def _sounds(config, count):
    audio = (
        getattr(config, "audio_config", None) or getattr(config, "encoder_config", None) or config
    )
    bins = getattr(audio, "num_mel_bins", None) or getattr(audio, "input_feat_per_channel", None)
    bins = bins or getattr(audio, "feature_projection_input_dim", 16)
    yield {"input_features": torch.randn(count, bins, 18)}
    yield {"input_features": torch.randn(count, 18, bins)}
    yield {"input_values": torch.randn(count, 2000)}
    yield {"input_values": torch.randn(count, 1, 4000)}


def _image_tokens(model, images):
    """How many placeholder tokens stand for each image."""
    settings = {}
    if "vision_feature_select_strategy" in inspect.signature(model.get_image_features).parameters:
        settings["vision_feature_select_strategy"] = getattr(
            model.config, "vision_feature_select_strategy", "default"
        )
    features = model.get_image_features(**images, **settings)
    features = (
        features.get("pooler_output", features[0]) if isinstance(features, dict) else features
    )
    features = torch.cat([x.reshape(-1, x.shape[-1]) for x in features])
    return len(features) // 2


def _with_text(model, media):
    accepted = inspect.signature(model.forward).parameters
    inputs = dict(media)
    if "input_ids" in accepted:
        inputs["input_ids"] = torch.randint(*ORDINARY_TOKENS, (2, 11))
        placeholder = getattr(model.config, "image_token_id", None)
        if "pixel_values" in media and placeholder and hasattr(model, "get_image_features"):
            image = torch.full((2, _image_tokens(model, media)), placeholder)
            tokens = torch.cat([inputs["input_ids"][:, :4], image, inputs["input_ids"][:, 4:]], 1)
            inputs["input_ids"] = tokens
            for name in ("mm_token_type_ids", "token_type_ids"):
                if name in accepted:
                    inputs[name] = (tokens == placeholder).long()
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = torch.randint(*ORDINARY_TOKENS, (2, 7))
    return inputs


def inputs_for(model):
    """A batch of two that the model runs on: with images or sound if it can, or else text alone."""
    torch.manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    media = [*_images(model.config, 2), *_sounds(model.config, 2)]
    for candidate in (x for x in media if x.keys() <= accepted.keys()):
        with contextlib.suppress(Exception), torch.no_grad():
            inputs = _with_text(model, candidate)
            model(**inputs)
            return inputs
    inputs = _with_text(model, {})
    with torch.no_grad():
        model(**inputs)
    return inputs
