"""The entry point that vLLM calls in each of its processes. It loads nothing of the backend."""


def register() -> None:
    from vllm.v1.attention.backends.mla.prefill.registry import register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import register_backend

    register_backend("TILEWISE", "tilewise.vllm.TilewiseBackend")
    register_backend("TILEWISE_MLA", "tilewise.vllm_mla.TilewiseMLABackend")
    register_mla_prefill_backend("TILEWISE", "tilewise.vllm_mla.TilewiseMLAPrefill")
