"""Assembly that puts files into a binary as read-only data."""

from relay_onnx.runtime.format1 import note
from relay_onnx.runtime.header import ALIGNMENT


def data(system: str, elf_section: str, symbol: str, *files: str) -> str:
    """No section's name may begin with .rela, or the linker takes its contents for relocations."""
    symbol = f"_{symbol}" if system == "macos" else symbol
    opening = {
        "linux": [f'.section {elf_section}, "a", %progbits', f".hidden {symbol}"],
        "windows": ['.section .weights, "dr"'],
        "macos": [".section __TEXT,__weights", f".private_extern {symbol}"],
        "wasm": [f".type {symbol},@object", f'.section .rodata.{symbol},"",@'],
    }[system]
    contents = [f".balign {ALIGNMENT}", f".globl {symbol}", f"{symbol}:", *(f'.incbin "{file}"' for file in files)]
    closing = {
        "linux": ['.section .note.GNU-stack, "", %progbits'],
        "wasm": [f".size {symbol}, . - {symbol}"],
    }.get(system, [])
    return "\n".join([*opening, *contents, ".byte 0", *closing, ""])


def elf_note(version: int, contents: str) -> str:
    return f"""
    .section .note.relay_onnx, "a", %note
    .balign 4
    .long {len(note.OWNER) + 1}, 2f - 1f, {version}
    .asciz "{note.OWNER.decode()}"
    .balign 4
1:  {contents}
2:  .balign 4
"""
