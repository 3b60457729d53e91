"""Rules for the compiled kernels that no run on a GPU would reliably catch."""

import os
import re
import shutil
import site
import subprocess
from pathlib import Path

import pytest

from matchops._runtime import native

WAIT = "ACQBULK"  # what griddepcontrol.wait assembles to
# Global and generic accesses. Those to shared, local and constant memory have other opcodes.
GLOBAL = {"LDG", "LDGSTS", "STG", "ATOMG", "RED", "REDG", "LD", "ST", "ATOM", "CCTL", "UBLKCP"}
INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(@\S+ )?([A-Z0-9_]+)(\S*)([^;]*);", re.MULTILINE)


def accesses_before_the_wait(code):
    """Follows every path from a kernel's entry until it waits."""
    program = {int(address, 16): parts for address, *parts in INSTRUCTION.findall(code)}
    found, seen, pending = [], set(), [0]
    while pending:
        address = pending.pop()
        if address in seen or address not in program:
            continue
        seen.add(address)
        predicate, opcode, modifiers, operands = program[address]
        if opcode in GLOBAL or opcode in ("BRX", "JMX"):  # the latter could lead anywhere
            found.append(f"{address:x}: {opcode}{modifiers}{operands}")
        if opcode in ("BRA", "CALL"):
            pending.append(int(operands.split()[-1], 16))
        conditional = predicate or (opcode == "BRA" and "," in operands)
        if conditional or opcode not in (WAIT, "BRA", "EXIT", "RET"):
            pending.append(address + 16)
    return found


def listing(*instructions):
    return "".join(f"  /*{16 * i:04x}*/  {text} ;\n" for i, text in enumerate(instructions))


def test_the_check_follows_branches():
    load = "LDG.E R0, desc[UR4][R2.64]"
    assert not accesses_before_the_wait(listing("LDC R1, c[0x0][0x28]", WAIT, load))
    assert not accesses_before_the_wait(listing("BRA 0x20", load, WAIT, "BRA 0x10"))
    assert accesses_before_the_wait(listing(load, WAIT))
    assert accesses_before_the_wait(listing("@P0 BRA 0x20", WAIT, load))
    assert accesses_before_the_wait(listing(f"@!P1 {WAIT}", load))


@pytest.mark.skipif("9.0" not in native.CUDA_ARCHITECTURES, reason="built without sm_90")
def test_no_kernel_touches_global_memory_before_the_one_before_it_has_finished():
    """With programmatic dependent launch it may start earlier: see ptx::await_previous_kernel."""
    from_pip = [str(Path(folder) / "nvidia/cu13/bin") for folder in site.getsitepackages()]
    path = os.pathsep.join([*from_pip, os.environ["PATH"]])
    if not (cuobjdump := shutil.which("cuobjdump", path=path)):
        pytest.skip("needs cuobjdump")
    command = [cuobjdump, "--dump-sass", "--gpu-architecture", "sm_90", native._C.__file__]
    dump = subprocess.check_output(command, text=True, env=os.environ | {"PATH": path})
    kernels = [part.split("\n", 1) for part in dump.split("Function : ")[1:]]
    ours = {name: code for name, code in kernels if "matchops" in name and "3cub" not in name[:8]}
    assert len(ours) > 100
    assert [name for name, code in ours.items() if WAIT not in code] == []
    early = {name: accesses_before_the_wait(code) for name, code in ours.items()}
    assert {name: found for name, found in early.items() if found} == {}
