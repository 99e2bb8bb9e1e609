"""Keeps vLLM in this process, on loopback and silent, and gives it a CPU platform."""

import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

import vllm.platforms

vllm.platforms.resolve_current_platform_cls_qualname = lambda: "cpu_stand_ins.StandInPlatform"
vllm.platforms._current_platform = None
