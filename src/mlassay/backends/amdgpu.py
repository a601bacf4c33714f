"""The facts that compiled AMD GPU code holds about its kernels, whichever compiler made it.

A code object is an ELF file. Its `AMDGPU` note lists the kernels' resources as MessagePack, from
which their occupancy follows, and its symbols give each kernel's machine code.

Matrix instructions (MFMA and WMMA) are counted by walking that code, decoding only each
instruction's length and the matrix opcodes. The compiler could write its assembly instead, but it
generates all the code a second time for that. The encodings are from AMD's instruction set manuals.
"""

import hashlib
import io
import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

# A 64-bit little-endian shared object for the HSA runtime, with the machine EM_AMDGPU.
_HEADER = re.compile(rb"\x7fELF\x02\x01\x01\x40.{8}\x03\x00\xe0\x00", re.DOTALL)

_KIB = 1024
_SIMDS = 4
"""That share one LDS: those of a compute unit, or on RDNA of a workgroup processor."""
_SCALAR_REGISTERS = 800
"""Of a CDNA SIMD. On RDNA every wave has its own."""

_ENTRY_OFFSET = slice(16, 24)
"""Where a kernel's descriptor holds the distance to its code, which other kernels shift."""

_LITERAL = 255
"""As an operand: the value follows the instruction."""
_CDNA_EXTRA_WORD = (_LITERAL, 249, 250)  # Or SDWA's or DPP's controls follow.
_RDNA_EXTRA_WORD = (_LITERAL, 233, 234, 250)  # Or DPP's controls follow.


def kernel_facts(binary: bytes) -> dict[str, dict[str, Any]]:
    """Find the code objects anywhere in a binary. Return fields of `Kernel`, by kernel name.

    Raises `ValueError` for one that is damaged, or in a format that is not known here.
    """
    facts: dict[str, dict[str, Any]] = {}
    try:
        for header in _HEADER.finditer(binary):
            facts.update(_kernels(ELFFile(io.BytesIO(binary[header.start() :]))))
    except (ELFError, LookupError) as error:
        raise ValueError(repr(error)) from error
    return facts


def _kernels(elf: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    metadata = _metadata(elf)
    chip = re.findall(r"gfx[0-9a-f]+", metadata["amdhsa.target"])[0]
    symbols = {}
    for table in elf.iter_sections("SHT_DYNSYM"):
        symbols.update({symbol.name: symbol for symbol in table.iter_symbols()})
    for kernel in metadata["amdhsa.kernels"]:
        code = _code_of(elf, symbols[kernel[".name"]])
        descriptor = _code_of(elf, symbols[kernel[".symbol"]])
        yield (
            kernel[".name"],
            {
                "vector_registers": kernel[".vgpr_count"],
                "scalar_registers": kernel[".sgpr_count"],
                "vector_spills": kernel[".vgpr_spill_count"],
                "scalar_spills": kernel[".sgpr_spill_count"],
                "scratch_bytes": kernel[".private_segment_fixed_size"],
                "lds_bytes": kernel[".group_segment_fixed_size"],
                "occupancy": occupancy(
                    chip,
                    vector_registers=kernel[".vgpr_count"],
                    scalar_registers=kernel[".sgpr_count"],
                    lds_bytes=kernel[".group_segment_fixed_size"],
                    workgroup_size=kernel[".max_flat_workgroup_size"],
                    wave_size=kernel[".wavefront_size"],
                ),
                "code_bytes": len(code),
                "matrix_instructions": matrix_instructions(chip, code),
                "code_hash": _code_hash(chip, kernel, code, descriptor),
            },
        )


def _code_hash(chip: str, kernel: dict[str, Any], code: bytes, descriptor: bytes) -> str:
    """The same instructions are another kernel with another workgroup size or rounding mode."""
    settings = bytearray(descriptor)
    del settings[_ENTRY_OFFSET]
    launch = [chip, kernel[".max_flat_workgroup_size"], kernel.get(".reqd_workgroup_size")]
    return hashlib.sha256(repr(launch).encode() + settings + code).hexdigest()[:16]


def _metadata(elf: Any) -> Any:
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU":
                return msgpack.unpackb(note["n_descdata"])
    raise LookupError("no AMDGPU note")


def _code_of(elf: Any, symbol: Any) -> bytes:
    section = elf.get_section(symbol["st_shndx"])
    elf.stream.seek(section["sh_offset"] + symbol["st_value"] - section["sh_addr"])
    return bytes(elf.stream.read(symbol["st_size"]))


@dataclass(frozen=True)
class _Chip:
    most_waves: int
    vector_registers: int
    """Of each lane of a SIMD, for waves of 64 threads."""
    register_block: int
    """A wave is given vector registers in blocks of this many."""
    lds_bytes: int
    lds_block: int
    """A workgroup is given LDS in blocks of this many bytes."""
    shares_scalar_registers: bool


_CDNA2_CHIP = _Chip(8, 512, 8, 64 * _KIB, 512, shares_scalar_registers=True)
_LARGE_RDNA = _Chip(16, 768, 12, 128 * _KIB, 1024, shares_scalar_registers=False)
_SMALL_RDNA = _Chip(16, 512, 8, 128 * _KIB, 1024, shares_scalar_registers=False)
_CHIPS = {
    "gfx908": _Chip(10, 256, 4, 64 * _KIB, 512, shares_scalar_registers=True),
    "gfx90a": _CDNA2_CHIP,
    "gfx942": _CDNA2_CHIP,
    "gfx950": _Chip(8, 512, 8, 160 * _KIB, 1280, shares_scalar_registers=True),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"), _LARGE_RDNA),
    **dict.fromkeys(("gfx1102", "gfx1103", "gfx1150"), _SMALL_RDNA),
}


def occupancy(
    chip: str,
    *,
    vector_registers: int,
    scalar_registers: int,
    lds_bytes: int,
    workgroup_size: int,
    wave_size: int,
) -> int | None:
    """Return the waves on the fullest SIMD, or None for a chip whose limits are not known here.

    A workgroup is placed whole, so waves that do not make up another workgroup do not count.
    """
    if (limits := _CHIPS.get(chip)) is None:
        return None
    narrowing = 64 // wave_size  # Half as many lanes leave twice as many registers to each.
    blocks = math.ceil(max(vector_registers, 1) / (limits.register_block * narrowing))
    waves = min(limits.most_waves, limits.vector_registers // limits.register_block // blocks)
    if limits.shares_scalar_registers:
        waves = min(waves, _SCALAR_REGISTERS // max(scalar_registers, 1))
    waves_in_workgroup = math.ceil(workgroup_size / wave_size)
    workgroups = waves * _SIMDS // waves_in_workgroup
    if lds_bytes:
        allocated = math.ceil(lds_bytes / limits.lds_block) * limits.lds_block
        workgroups = min(workgroups, limits.lds_bytes // allocated)
    return math.ceil(workgroups * waves_in_workgroup / _SIMDS)


def _bits(word: int, high: int, low: int) -> int:
    return (word >> low) & ((1 << (high - low + 1)) - 1)


def _scalar_length(word: int, set_register: int, with_constant: tuple[int, ...] = ()) -> int:
    """Of the ALU and control instructions, which begin with the bits 10."""
    encoding, first, second = word >> 23, _bits(word, 7, 0), _bits(word, 15, 8)
    if encoding == 0b101111111:  # SOPP
        return 1
    if encoding == 0b101111101:  # SOP1
        return 1 + (first == _LITERAL)
    if encoding != 0b101111110 and word >> 28 == 0b1011:  # SOPK
        return 1 + (_bits(word, 27, 23) == set_register)
    return 1 + (_LITERAL in (first, second) or _bits(word, 29, 23) in with_constant)


def _cdna_length(words: Sequence[int], at: int) -> int:
    word = words[at]
    if word >> 31 == 0:  # VOP1, VOP2 and VOPC. Four opcodes, such as v_madak, take a constant.
        return 1 + (word & 0x1FF in _CDNA_EXTRA_WORD or word >> 25 in (23, 24, 36, 37))
    if word >> 30 == 0b10:
        return _scalar_length(word, set_register=20)
    return 2


def _rdna_length(words: Sequence[int], at: int) -> int:
    word = words[at]
    if word >> 31 == 0:  # VOP1, VOP2 and VOPC. Four opcodes, such as v_fmaak, take a constant.
        return 1 + (word & 0x1FF in _RDNA_EXTRA_WORD or word >> 25 in (44, 45, 55, 56))
    if word >> 30 == 0b10:
        return _scalar_length(word, set_register=19, with_constant=(69, 70))
    encoding, operands = word >> 26, words[at + 1]
    if encoding in (0b110101, 0b110011):  # VOP3 and VOP3P
        others = _bits(operands, 17, 9), _bits(operands, 26, 18)
        return 2 + (operands & 0x1FF in _RDNA_EXTRA_WORD or _LITERAL in others)
    if encoding == 0b110010:  # VOPD, two operations in one. Opcodes 1 and 2 take a constant.
        constant = {_bits(word, 25, 22), _bits(word, 21, 17)} & {1, 2}
        return 2 + bool(constant or _LITERAL in (word & 0x1FF, operands & 0x1FF))
    return 3 if encoding in (0b110001, 0b111011) else 2  # RDNA4's buffer and flat accesses.


def _by_opcode(**opcodes: Iterable[int]) -> dict[int, str]:
    input_types: dict[int, str] = {}
    for input_type, group in opcodes.items():
        input_types |= dict.fromkeys(group, input_type)
    return input_types


# Of 8-bit floats, f8 has four exponent bits and bf8 five. The two inputs may differ.
_FORMAT_FIELDS = "by its fields"
_FORMATS = ("f8", "bf8", "f6", "bf6", "f4")
"""What the fields CBSZ and BLGP of an F8F6F4 instruction say of its first and second input."""

_MFMA = _by_opcode(
    f32=(0x40, 0x41, 0x42, 0x44, 0x45),
    f16=(0x48, 0x49, 0x4A, 0x4C, 0x4D),
    i8=(0x50, 0x51, 0x52),
    f64=(0x6E, 0x6F),
)
_CDNA2 = _MFMA | _by_opcode(i8=(0x54, 0x55), bf16=range(0x63, 0x6E))
_CDNA3 = _MFMA | _by_opcode(
    xf32=(0x3E, 0x3F),
    f16=(0x62, 0x64),
    bf16=(*range(0x5D, 0x62), 0x66, 0x68),
    i8=(0x56, 0x57, 0x6A, 0x6C),
    bf8=range(0x70, 0x80, 4),
    bf8xf8=range(0x71, 0x80, 4),
    f8xbf8=range(0x72, 0x80, 4),
    f8=range(0x73, 0x80, 4),
)
_CDNA4 = _CDNA3 | _by_opcode(
    f16=(0x54, 0x55, 0x5A, 0x5B),
    bf16=(0x35, 0x37, 0x39, 0x46),
    i8=(0x36, 0x38, 0x3A, 0x47),
    bf8=(0x3B, 0x4B),
    bf8xf8=(0x3C, 0x4E),
    f8xbf8=(0x3D, 0x4F),
    f8=(0x43, 0x53),
)
_CDNA4 |= dict.fromkeys((0x2D, 0x2E), _FORMAT_FIELDS)
_RDNA3 = _by_opcode(f16=(0x40, 0x42), bf16=(0x41, 0x43), i8=(0x44,), i4=(0x45,))
_RDNA4 = _RDNA3 | _by_opcode(
    f16=(0x50, 0x52),
    bf16=(0x51, 0x53),
    i8=(0x54,),
    i4=(0x4A, 0x55, 0x56),
    f8=(0x46, 0x57),
    f8xbf8=(0x47, 0x58),
    bf8xf8=(0x48, 0x59),
    bf8=(0x49, 0x5A),
)


@dataclass(frozen=True)
class _InstructionSet:
    length: Callable[[Sequence[int], int], int]
    """In words, of the instruction that starts at an index."""
    vop3p: int
    """The first nine bits of the encoding that matrix instructions have."""
    input_types: dict[int, str]
    """Of the matrix instructions, by opcode."""


# By how the chip's name begins.
_INSTRUCTION_SETS = {
    ("gfx908", "gfx90a"): _InstructionSet(_cdna_length, 0b110100111, _CDNA2),
    ("gfx942",): _InstructionSet(_cdna_length, 0b110100111, _CDNA3),
    ("gfx950",): _InstructionSet(_cdna_length, 0b110100111, _CDNA4),
    ("gfx110", "gfx115"): _InstructionSet(_rdna_length, 0b110011000, _RDNA3),
    ("gfx120",): _InstructionSet(_rdna_length, 0b110011000, _RDNA4),
}


def matrix_instructions(chip: str, code: bytes) -> dict[str, int] | None:
    """Count them by the type of their inputs. None for a chip that has none or is not known."""
    known = next((s for names, s in _INSTRUCTION_SETS.items() if chip.startswith(names)), None)
    if known is None:
        return None
    words, at = array("I", code), 0
    counts: Counter[str] = Counter()
    while at < len(words):
        word = words[at]
        if word >> 23 == known.vop3p and (found := known.input_types.get(_bits(word, 22, 16))):
            if found == _FORMAT_FIELDS:
                formats = _FORMATS[_bits(word, 10, 8)], _FORMATS[_bits(words[at + 1], 31, 29)]
                found = "x".join(dict.fromkeys(formats))
            counts[found] += 1
        at += known.length(words, at)
    return dict(sorted(counts.items()))
