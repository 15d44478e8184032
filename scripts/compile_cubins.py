"""Compiles every .cu file in a folder to a cubin with NVRTC, which needs no GPU and no driver.

Usage: compile_cubins.py LIBNVRTC FOLDER ARCHITECTURE...
"""

import ctypes
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path


def problems(library: str, architecture: str, path: Path) -> list[str]:
    nvrtc = ctypes.CDLL(library)
    source = path.read_bytes()

    def fetch(program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    found = []
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, path.name.encode(), 0, None, None)
    options = (ctypes.c_char_p * 2)(f"--gpu-architecture={architecture}".encode(), b"--fmad=false")
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        found.append(fetch(program, "ProgramLog").decode())
    elif not fetch(program, "CUBIN").startswith(b"\x7fELF"):
        found.append("no cubin came out")
    else:
        ptx = fetch(program, "PTX")
        if b"uint4*)" in source and b".v4." not in ptx and b".v2." not in ptx:
            found.append("its packs do not move 16 bytes at a time")
        if b"typedef float real" in source and b".local" in ptx:
            found.append("it spills to local memory")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return [f"{path.name} for {architecture}: {problem}" for problem in found]


def main() -> None:
    library, folder, *architectures = sys.argv[1:]
    if not architectures:
        sys.exit(__doc__)
    paths = sorted(Path(folder).glob("*.cu"))
    if not paths:
        sys.exit(f"no kernels in {folder}")
    for architecture in architectures:
        with ProcessPoolExecutor() as pool:
            results = pool.map(partial(problems, library, architecture), paths, chunksize=8)
            found = [problem for each in results for problem in each]
        if found:
            sys.exit("\n".join(found))
        print(f"{len(paths)} kernels compiled for {architecture}")


if __name__ == "__main__":
    main()
