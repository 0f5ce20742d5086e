"""The one compiled part: the plain-C launcher and its binding. All else is in pyproject.toml."""

from setuptools import Extension, setup

NATIVE = "src/gemmweave/runtime/native"

setup(
    ext_modules=[
        Extension(
            "gemmweave.runtime._native",
            sources=[f"{NATIVE}/{name}.c" for name in ("binding", "dispatch", "ffi", "guards", "launcher")],
            depends=[
                f"{NATIVE}/{name}.h" for name in ("dispatch", "dlpack", "driver", "ffi", "guards", "launcher", "xla")
            ],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-fno-plt", "-fvisibility=hidden"],  # a call makes hundreds of small ones
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
