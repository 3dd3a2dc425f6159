"""Compile vault.c into a Solana program (SBPF v3). Usage: python build.py OUTPUT

lld refuses BPF objects, and GNU ld does not write the header that Solana's loader asks for. The program is one
translation unit, so all that is left to do is to place its constants and write that header.
"""

import io
import struct
import subprocess
import sys
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

COMPILE = [
    *("-m", "ziglang", "clang", "-target", "bpfel", "-std=c23", "-Os", "-Wall", "-Wextra", "-Werror"),
    # Later CPUs have 32-bit and signed arithmetic, which SBPF runs with other results.
    "-mcpu=v2",
    *("-ffreestanding", "-fno-builtin", "-nostdinc", "-fno-strict-aliasing", "-fno-asynchronous-unwind-tables"),
    *("-mllvm", "-bpf-stack-size=4096", "-c", "vault.c", "-o", "-"),
]

CODE_ADDRESS = 1 << 32
WORD = 8
R_BPF_64_64 = 1
ET_DYN, EM_BPF, SBPF_VERSION, PT_LOAD, PF_X, PF_R = 3, 247, 3, 1, 1, 4
FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT_HEADER = struct.Struct("<IIQQQQQQ")


def place_constants(elf: ELFFile) -> tuple[bytes, dict[int, int]]:
    """The read-only segment, which is mapped at address 0, and the address of each section in it."""
    # C promises that no object is at the null address.
    constants, addresses = bytes(WORD), {}
    for index, section in enumerate(elf.iter_sections()):
        if section.name.startswith(".rodata") and not elf.has_section(f".rel{section.name}"):
            addresses[index] = len(constants)
            constants += section.data() + bytes(-section.data_size % WORD)
        elif section["sh_flags"] & SH_FLAGS.SHF_ALLOC and section.name != ".text":
            sys.exit(f"cannot place {section.name}: a program has only code and constants without pointers.")
    return constants, addresses


def link(elf: ELFFile) -> bytes:
    constants, addresses = place_constants(elf)
    code = bytearray(elf.get_section_by_name(".text").data())
    symbols = elf.get_section_by_name(".symtab")
    for relocation in elf.get_section_by_name(".rel.text").iter_relocations():
        symbol = symbols.get_symbol(relocation["r_info_sym"])
        if relocation["r_info_type"] != R_BPF_64_64 or symbol["st_shndx"] not in addresses:
            sys.exit(f"cannot link {symbol.name}: every function but the entrypoint must be static.")
        operand = relocation["r_offset"] + 4
        (addend,) = struct.unpack_from("<I", code, operand)
        struct.pack_into("<I", code, operand, addresses[symbol["st_shndx"]] + symbol["st_value"] + addend)

    entry = CODE_ADDRESS + symbols.get_symbol_by_name("entrypoint")[0]["st_value"]
    identity = (b"\x7fELF\x02\x01\x01", ET_DYN, EM_BPF, 1)
    tables = (FILE_HEADER.size, SEGMENT_HEADER.size, 2, 64, 0, 0)
    headers = FILE_HEADER.pack(*identity, entry, FILE_HEADER.size, 0, SBPF_VERSION, *tables)
    offset = FILE_HEADER.size + 2 * SEGMENT_HEADER.size
    for flags, address, size in (PF_R, 0, len(constants)), (PF_X, CODE_ADDRESS, len(code)):
        headers += SEGMENT_HEADER.pack(PT_LOAD, flags, offset, address, address, size, size, WORD)
        offset += size
    return headers + constants + code


if __name__ == "__main__":
    compiled = subprocess.run([sys.executable, *COMPILE], cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)
    Path(sys.argv[1]).write_bytes(link(ELFFile(io.BytesIO(compiled.stdout))))
