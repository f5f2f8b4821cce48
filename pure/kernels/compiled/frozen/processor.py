"""The instructions that kernels may use: this processor's, or those that ``NUMBA_CPU_FEATURES`` names."""

from numba.core.registry import cpu_target

from ....torch_private import request_amx

_, _, _FLAGS = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = {flag.removeprefix("+") for flag in _FLAGS.split(",") if flag.startswith("+")}

HAS_AVX2 = "avx2" in _FEATURES
HAS_AVX512 = {"avx512f", "avx512bw"} <= _FEATURES
HAS_VNNI = HAS_AVX512 and "avx512vnni" in _FEATURES
HAS_VBMI2 = HAS_AVX512 and "avx512vbmi2" in _FEATURES
HAS_AMX = HAS_AVX512 and "amx-int8" in _FEATURES and request_amx()
