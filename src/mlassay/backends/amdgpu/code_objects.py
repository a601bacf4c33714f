"""The facts that AMD code objects hold about their kernels.

A code object is an ELF file. Its `AMDGPU` note lists the kernels' resources as MessagePack, and
its symbols give each kernel's machine code.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

import msgpack
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from mlassay.backends.amdgpu.instructions import matrix_instructions
from mlassay.backends.amdgpu.occupancy import occupancy

# A 64-bit little-endian shared object for the HSA runtime, with the machine EM_AMDGPU.
_HEADER = re.compile(rb"\x7fELF\x02\x01\x01\x40.{8}\x03\x00\xe0\x00", re.DOTALL)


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
    notes = [note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes()]
    described = [note["n_descdata"] for note in notes if note["n_name"] == "AMDGPU"]
    metadata = msgpack.unpackb(described[0])
    chip = re.findall(r"gfx[0-9a-f]+", metadata["amdhsa.target"])[0]
    tables = elf.iter_sections("SHT_DYNSYM")
    symbols = {symbol.name: symbol for table in tables for symbol in table.iter_symbols()}
    for kernel in metadata["amdhsa.kernels"]:
        code = _code_of(elf, symbols[kernel[".name"]])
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
            },
        )


def _code_of(elf: Any, symbol: Any) -> bytes:
    section = elf.get_section(symbol["st_shndx"])
    elf.stream.seek(section["sh_offset"] + symbol["st_value"] - section["sh_addr"])
    return bytes(elf.stream.read(symbol["st_size"]))
