"""Keeps vLLM in this process, on loopback and silent, and gives it a CPU platform."""

import os

import pytest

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


@pytest.fixture
def small_engine():
    """Settings with which vLLM's engine runs on a CPU, with no compiler and little memory."""
    return {
        "dtype": "float32",
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
        "block_size": 16,
        "max_num_seqs": 4,
        "gpu_memory_utilization": 0.1,
    }
