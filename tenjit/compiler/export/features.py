"""Where a CPU reports each feature that a target can have, as a `struct feature` of machine.h."""

from tenjit.errors import UnsupportedError

_PLACES = {
    # cpuid's leaf, subleaf, register and bit; then the registers that the system must save.
    "sse2": "1, 0, EDX, 26, XMM",
    "sse4.2": "1, 0, ECX, 20, XMM",
    "movbe": "1, 0, ECX, 22, XMM",
    "popcnt": "1, 0, ECX, 23, XMM",
    "lzcnt": "0x80000001, 0, ECX, 5, XMM",
    "bmi": "7, 0, EBX, 3, XMM",
    "bmi2": "7, 0, EBX, 8, XMM",
    "gfni": "7, 0, ECX, 8, XMM",
    "fma": "1, 0, ECX, 12, YMM",
    "avx": "1, 0, ECX, 28, YMM",
    "f16c": "1, 0, ECX, 29, YMM",
    "avx2": "7, 0, EBX, 5, YMM",
    "avxvnni": "7, 1, EAX, 4, YMM",
    "avx512f": "7, 0, EBX, 16, ZMM",
    "avx512dq": "7, 0, EBX, 17, ZMM",
    "avx512cd": "7, 0, EBX, 28, ZMM",
    "avx512bw": "7, 0, EBX, 30, ZMM",
    "avx512vl": "7, 0, EBX, 31, ZMM",
    "avx512vbmi": "7, 0, ECX, 1, ZMM",
    "avx512vnni": "7, 0, ECX, 11, ZMM",
    "avx512bf16": "7, 1, EAX, 5, ZMM",
    # The entry of the auxiliary vector, and its bit.
    "neon": "AT_HWCAP, 1",
}


def place_of(feature: str) -> str:
    if feature not in _PLACES:
        raise UnsupportedError(f"a library cannot check for {feature}: export for a named target")
    return _PLACES[feature]
