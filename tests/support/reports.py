"""Environment reports in vLLM's two layouts, for made-up machines."""

SITE = "/opt/env/lib/python3.12/site-packages"
AVX512 = "fpu vme sse sse2 ssse3 fma avx avx2 avx512f avx512bw"


def report(
    *,
    torch="2.8.0+cu128",
    vllm="0.11.0",
    gpus=("NVIDIA H100 80GB HBM3",),
    driver="580.95.05",
    nvcc="Could not collect",
    rocm="N/A",
    glibc="2.35",
    flags=AVX512,
    available=None,
    link="NV18",
    packages=(),
    variables=(),
    sections=True,
):
    """A sound machine, unless the arguments break it."""
    tag = torch.partition("+cu")[2]
    cuda = f"{tag[:-1]}.{tag[-1]}" if tag else "N/A"
    listing = "".join(f"\nGPU {index}: {name}" for index, name in enumerate(gpus)) if rocm == "N/A" else gpus[0]
    names = [f"GPU{index}" for index in range(len(gpus))]
    rows = ["\t".join([row, *(" X " if row == column else link for column in names), "0-15\t0"]) for row in names]
    parts = {
        "System Info": {"OS": "Ubuntu 22.04.5 LTS (x86_64)", "GCC version": "11.4.0", "Libc version": f"glibc-{glibc}"},
        "PyTorch Info": {
            "PyTorch version": torch,
            "Is debug build": "False",
            "CUDA used to build PyTorch": cuda,
            "ROCM used to build PyTorch": rocm,
        },
        "Python Environment": {"Python version": "3.12.7 (main, Oct  1 2024, 08:52:12) [GCC 11.4.0] (64-bit runtime)"},
        "CUDA / GPU Info": {
            "Is CUDA available": bool(gpus) if available is None else available,
            "CUDA runtime version": nvcc,
            "GPU models and configuration": listing or "No CUDA",
            "Nvidia driver version": driver,
            "cuDNN version": "Could not collect",
        },
        "CPU Info": {"Model name": "Example(R) 9000 @ 2.10GHz", "CPU family": 6, "Flags": flags, "NUMA node(s)": 1},
        "Versions of relevant libraries": [f"[pip3] {package}" for package in (f"torch=={torch}", *packages)],
        "vLLM Info": {"vLLM Version": vllm, "GPU Topology": "\n".join(["", "\t".join(names), *rows, "", "Legend:"])},
        "Environment Variables": list(variables),
    }
    lines = ["Collecting environment information..."]
    for title, entries in parts.items():
        lines += ["=" * 30, title.center(30), "=" * 30] if sections else [""]
        if isinstance(entries, dict):
            entries = [f"{label:{29 if sections else 1}}: {value}" for label, value in entries.items()]
        lines += entries
    return "\n".join(lines) + "\n"


def traceback(error, package="vllm"):
    return f"""Traceback (most recent call last):
  File "/opt/env/bin/vllm", line 8, in <module>
    sys.exit(main())
  File "{SITE}/{package}/__init__.py", line 3, in <module>
    from . import _native
{error}
"""


def undefined(symbol, file="vllm/_C.abi3.so"):
    return traceback(f"ImportError: {SITE}/{file}: undefined symbol: {symbol}")


def missing(library, package="vllm"):
    return traceback(f"ImportError: {library}: cannot open shared object file: No such file or directory", package)
