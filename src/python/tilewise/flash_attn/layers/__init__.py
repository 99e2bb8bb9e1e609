"""The part of flash_attn.layers that other packages import."""
