"""Builds CANN's libraries as empty shells, which is all that `import torch_npu` needs.

Usage: python hollow_cann.py FOLDER, and then put FOLDER in LD_LIBRARY_PATH.
"""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

LIBRARIES = ("ascendcl", "acl_op_compiler", "acl_tdt_channel", "atb", "ge_runner", "graph", "hccl")
CANN_SYMBOL = re.compile(r"(acl|rt[A-Z]|Hccl|Msprof|_ZN3atb)\w+")


def build(folder):
    binaries = [file.locate() for file in metadata.files("torch-npu") if file.suffix == ".so"]
    command = ["nm", "--dynamic", "--undefined-only", "--just-symbols", *binaries]
    undefined = subprocess.check_output(command, text=True).split()
    # 0 is success. The wheel crashes while reporting any other status.
    functions = {
        f"long {name}(void) {{ return 0; }}" for name in filter(CANN_SYMBOL.fullmatch, undefined)
    }
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "hollow.c"
    source.write_text("\n".join(sorted(functions)))
    for library in LIBRARIES:
        subprocess.check_call(["cc", "-shared", "-fPIC", source, "-o", folder / f"lib{library}.so"])


if __name__ == "__main__":
    build(Path(sys.argv[1]))
