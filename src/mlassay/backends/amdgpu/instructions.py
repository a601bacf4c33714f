"""Counting the matrix instructions (MFMA and WMMA) in AMD machine code.

The compiler could write its assembly instead, but it generates all the code a second time for
that. So this walks the code, decoding only each instruction's length and the matrix opcodes.
The encodings are those of AMD's instruction set manuals.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_LITERAL = 255
"""As an operand: the value follows the instruction."""
_CDNA_EXTRA_WORD = (_LITERAL, 249, 250)  # Or SDWA's or DPP's controls follow.
_RDNA_EXTRA_WORD = (_LITERAL, 233, 234, 250)  # Or DPP's controls follow.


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
    return {opcode: input_type for input_type, group in opcodes.items() for opcode in group}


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
    f8=range(0x70, 0x80),
)
_CDNA4 = _CDNA3 | _by_opcode(
    f16=(0x54, 0x55, 0x5A, 0x5B),
    bf16=(0x35, 0x37, 0x39, 0x46),
    i8=(0x36, 0x38, 0x3A, 0x47),
    f8=(0x2D, 0x2E, 0x3B, 0x3C, 0x3D, 0x43, 0x4B, 0x4E, 0x4F, 0x53),
)
_RDNA3 = _by_opcode(f16=(0x40, 0x42), bf16=(0x41, 0x43), i8=(0x44,), i4=(0x45,))
_RDNA4 = _RDNA3 | _by_opcode(
    f16=(0x50, 0x52),
    bf16=(0x51, 0x53),
    i8=(0x54,),
    i4=(0x4A, 0x55, 0x56),
    f8=(*range(0x46, 0x4A), *range(0x57, 0x5B)),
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
            counts[found] += 1
        at += known.length(words, at)
    return dict(sorted(counts.items()))
