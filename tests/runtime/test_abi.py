"""The launcher declares the driver's, DLPack's and XLA's structs itself. Their own headers must agree."""

import subprocess

import pytest

from gemmweave.export.cuda import NATIVE
from gemmweave.ir.dtypes import BF16, BOOL, E4M3, E5M2, E8M0, FP16, FP32, INT32, INT64, UINT8
from gemmweave.runtime.libraries.dlpack import DLPACK_TYPES
from tests.support.harness import packaged


def same_layout(ours, theirs, **members):
    offsets = (f"offsetof({ours}, {mine}) == offsetof({theirs}, {other})" for mine, other in members.items())
    return [f"sizeof({ours}) == sizeof({theirs})", *offsets]


def assert_compiles(ours, theirs, facts):
    if theirs is None:
        pytest.skip(f"no installed package brings the header that {ours} follows")
    lines = [f'#include "{each}"' for each in ("stddef.h", NATIVE / ours, theirs)]
    lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    command = ["cc", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_drivers_structs():
    config = {"grid": "gridDimX", "block": "blockDimX", "shared_bytes": "sharedMemBytes", "stream": "hStream"}
    facts = [
        *same_layout("gw_launch_attribute", "CUlaunchAttribute", id="id", value="value"),
        *same_layout("gw_launch_config", "CUlaunchConfig", **config, attributes="attrs", attribute_count="numAttrs"),
        "GW_ATTRIBUTE_CLUSTER == (int)CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION",
        "GW_ATTRIBUTE_DEPENDENT_LAUNCH == (int)CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
    ]
    assert_compiles("driver.h", packaged("nvidia", "*/include/cuda.h"), facts)


def test_dlpacks_structs_and_codes():
    names = {FP16: "Float", FP32: "Float", BF16: "Bfloat", E4M3: "Float8_e4m3fn", E5M2: "Float8_e5m2", UINT8: "UInt"}
    names |= {BOOL: "Bool", INT32: "Int", INT64: "Int", E8M0: "Float8_e8m0fnu"}
    tensor = {name: name for name in ("data", "shape", "strides", "byte_offset")} | {"rank": "ndim"}
    tensor |= {name: f"device.{name}" for name in ("device_type", "device_id")}
    tensor |= {f"type_{name}": f"dtype.{name}" for name in ("code", "bits", "lanes")}
    exchange = {"describe": "dltensor_from_py_object_no_sync", "current_stream": "current_work_stream"}
    facts = [
        *same_layout("dl_tensor", "DLTensor", **tensor),
        *same_layout("dl_versioned", "DLManagedTensorVersioned", major="version", flags="flags", tensor="dl_tensor"),
        *same_layout("dl_exchange", "DLPackExchangeAPI", major="header.version", **exchange),
        "DL_MAJOR == DLPACK_MAJOR_VERSION && DL_READ_ONLY == DLPACK_FLAG_BITMASK_READ_ONLY",
        "DL_CPU == (int)kDLCPU && DL_CUDA == (int)kDLCUDA && DL_PINNED == (int)kDLCUDAHost",
        *(f"{code} == kDL{names[dtype]}" for (code, _), dtype in DLPACK_TYPES.items()),
    ]
    assert_compiles("dlpack.h", packaged("torch", "include/ATen/dlpack.h"), facts)


def test_xlas_structs_and_codes():
    def starts_alike(ours, theirs, **members):
        return [f"sizeof({ours}) <= sizeof({theirs})", *same_layout(ours, theirs, **members)[1:]]

    functions = {"create_error": "Error_Create", "get_stream": "Stream_Get", "get_ordinal": "DeviceOrdinal_Get"}
    frame = {"extensions": "extension_start", "api": "api", "context": "ctx", "arguments": "args", "results": "rets"}
    facts = [
        *same_layout("xla_version", "XLA_FFI_Api_Version", major="major_version", minor="minor_version"),
        *starts_alike("xla_metadata", "XLA_FFI_Metadata", version="api_version", traits="traits"),
        *same_layout("xla_extension", "XLA_FFI_Metadata_Extension", type="extension_base.type", metadata="metadata"),
        *same_layout("xla_new_error", "XLA_FFI_Error_Create_Args", message="message", code="errc"),
        *same_layout("xla_stream_query", "XLA_FFI_Stream_Get_Args", context="ctx", stream="stream"),
        *same_layout("xla_ordinal_query", "XLA_FFI_DeviceOrdinal_Get_Args", context="ctx", ordinal="device_ordinal"),
        *starts_alike("xla_api", "XLA_FFI_Api", **{key: f"XLA_FFI_{name}" for key, name in functions.items()}),
        *starts_alike("xla_api", "XLA_FFI_Api", version="api_version"),
        *same_layout("xla_buffer", "XLA_FFI_Buffer", data="data", sizes="dims"),
        *same_layout("xla_buffers", "XLA_FFI_Args", count="size", buffers="args"),
        *same_layout("xla_buffers", "XLA_FFI_Rets", count="size", buffers="rets"),
        *same_layout("xla_scalar", "XLA_FFI_Scalar", value="value"),
        *same_layout("xla_attributes", "XLA_FFI_Attrs", values="attrs"),
        *starts_alike("xla_frame", "XLA_FFI_CallFrame", **frame, attributes="attrs"),
        "XLA_MAJOR == XLA_FFI_API_MAJOR && XLA_MINOR <= XLA_FFI_API_MINOR",
        "XLA_METADATA_EXTENSION == (int)XLA_FFI_Extension_Metadata",
        "XLA_INTERNAL_ERROR == (int)XLA_FFI_Error_Code_INTERNAL",
    ]
    assert_compiles("xla.h", packaged("jaxlib", "include/xla/ffi/api/c_api.h"), facts)
