"""The entry point that vLLM calls in each of its processes. It loads nothing of the backend."""


def register() -> None:
    from vllm.v1.attention.backends.registry import register_backend

    register_backend("TILEWISE", "tilewise.vllm.TilewiseBackend")
